"""A script's mistakes are explained on NCCL as on gloo, though its host may run on for many steps."""

import pytest

from tests.gpu.test_scripts import ON_NCCL, assert_only_calls_differ
from tests.simulated_gpu.findings import SIMULATED
from tests.support.script_models import MISTAKES, MODELS, Mistake, assert_explained
from tests.support.scripts import run_script

ON_GPU = MISTAKES | {
    "normalises_alone": Mistake("SyncBatchNorm", "model.eval()", mark="norm"),
    "skipped_new_group_on_a_bound_device": MISTAKES["skipped_new_group"],
}


@pytest.mark.full
@pytest.mark.parametrize("case", ON_GPU)
def test_the_incident_has_the_step_where_the_ranks_parted_and_the_cure(jobs, findings, tmp_path, case):
    if case == "normalises_alone" and SIMULATED:
        pytest.skip("the simulated GPU has no kernels for SyncBatchNorm")
    result = run_script(jobs, MODELS, case, tmp_path, env=ON_NCCL)
    assert_only_calls_differ(findings)
    assert_explained(result, ON_GPU[case])


@pytest.mark.full
def test_ranks_that_differ_in_their_lines_steps_and_groups_are_left_alone(jobs):
    result = run_script(jobs, MODELS, "differs_and_is_healthy", env=ON_NCCL)
    assert (result.record["state"], result.incidents, result.warnings) == ("succeeded", [], [])
