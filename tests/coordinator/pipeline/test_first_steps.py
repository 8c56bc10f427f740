import pytest

from stageward_coordinator.pipeline.first_steps import FirstSteps
from stageward_coordinator.records import PlanSummary


@pytest.mark.parametrize(
    ("predicted_s", "predicted_mb", "said"),
    [
        (0.9, 1100, ""),
        (0.5, 1100, "A step takes 1 s, where 0.5 s was predicted."),
        (None, 2000, "The peak memory is 1,000 MiB, where 2,000 MiB was predicted."),
    ],
)
def test_a_prediction_is_held_against_the_steps_after_the_warm_up(predicted_s, predicted_mb, said):
    layout = {"schedule": "1f1b", "layers_per_stage": [1], "rank_of_stage": [0], "reason": ""}
    plan, steps = (
        PlanSummary(**layout, predicted_step_s=predicted_s, predicted_peak_memory_mb=predicted_mb),
        FirstSteps(),
    )
    for seconds in (30, 9, 1, 1, 7, 1, 1):
        assert plan.measured_step_s is None
        steps.add(plan, [{"seconds": seconds, "peak_memory_mb": 1000}], is_last=False)
    assert (plan.measured_step_s, plan.measured_peak_memory_mb) == (1, 1000)
    assert plan.misprediction.startswith(said)
    assert bool(plan.misprediction) == bool(said)
