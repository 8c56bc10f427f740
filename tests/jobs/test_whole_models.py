"""A model that is handed over whole trains as in a plain loop, and loads back into its own class."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from stageward_worker.offline.export import export_checkpoint
from tests.support import stateful_models
from tests.support import whole_models as models
from tests.support.harness import ROOT, assert_close, assert_same_bits
from tests.support.matrices import sampled
from tests.support.reference import train_whole_model

KINDS = ["Gpt", "Bert", "T5", "Vit", "ResNet", "UNet", "Moe", "Mixtral", "Recurrent"]
EVAL = {"every_steps": 2, "microbatches": 1}
IN_FLOAT32 = ("T5", "Mixtral")
"""These compute their norms or their loss in float32, whatever their weights are in."""


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def whole(kind, **args):
    return {"python": f"{ROOT}/tests/support/whole_models.py:{kind}", "args": args}


def stateful(folder, **args):
    """The ranks do not have the tests on their path."""
    lines = ["import sys", f"sys.path.append({str(ROOT)!r})", "from tests.support.stateful_models import Stateful"]
    (folder / "stateful.py").write_text("\n".join(lines))
    return {"python": f"{folder}/stateful.py:Stateful", "args": args}


def assert_plain_loop(result, kind, microbatches=4, eval_every=None, **args):
    source = getattr(models, kind)(**args)
    model, evaluations = train_whole_model(source, microbatches=microbatches, eval_every=eval_every)
    tolerance = 1e-5 if kind in IN_FLOAT32 else 1e-9
    assert_close(result.weights, model.state_dict(), tolerance)
    source.model().load_state_dict(result.weights, strict=True)
    reported = [line["eval_loss"] for line in result.metrics if "eval_loss" in line]
    assert reported == pytest.approx(evaluations[len(evaluations) - len(reported) :], abs=tolerance)


@pytest.mark.parametrize("ranks", [2, full(3)])
@pytest.mark.parametrize("kind", [kind if kind == "UNet" else full(kind) for kind in KINDS])
def test_each_kind_of_model_gives_the_plain_loop_through_a_killed_rank(jobs, findings, kind, ranks):
    if kind == "Recurrent" and jobs.is_simulated:
        pytest.skip("The simulated GPU has no kernel for an LSTM.")
    result = jobs.run(whole(kind, kill=str(jobs.folder / "killed")), ranks, eval=EVAL)
    # Labels that an aborted receive has left as garbage may cost a GPU its context, which the recovery has to outlast.
    assert [line for line in findings.take() if "device-side assert" not in line] == []
    assert_plain_loop(result, kind, eval_every=2)
    assert [incident["kind"] for incident in result.incidents] == ["rank_died"]
    assert [warning for warning in result.warnings if not warning.startswith("Host sync")] == []


@pytest.mark.full
@pytest.mark.parametrize("schedule", ["auto", "gpipe", "interleaved", "zero_bubble", "zbv", "dualpipev"])
@pytest.mark.parametrize("kind", ["T5", "ResNet", "Moe"])
def test_every_schedule(jobs, kind, schedule):
    assert_plain_loop(jobs.run(whole(kind), schedule=schedule, eval=EVAL), kind, eval_every=2)


@pytest.mark.parametrize(
    "options",
    [
        full({"data_parallel": {"ranks": 2}}),
        full({"data_parallel": {"ranks": 2, "sharding": "broadcast"}}),
        full({"data_parallel": {"ranks": 2, "sharding": "allgather"}}),
        {"tensor_parallel": {"ranks": 2}, "recompute": True},
        full({"compile": True}),
    ],
    ids=str,
)
def test_every_layout(jobs, options):
    result = jobs.run(whole("Gpt"), **options)
    assert_plain_loop(result, "Gpt", microbatches=4 * options.get("data_parallel", {"ranks": 1})["ranks"])
    assert result.warnings == []


WAYS = ["checkpoints", "branches_on_data", "skips_blocks", "exits_early", "keeps_buffers", "runs_twice"]


@pytest.mark.parametrize("way", sampled([*WAYS, "stashes_its_result"], every=7))
def test_a_forward_that_takes_its_own_ways(jobs, findings, way):
    result = jobs.run(whole("Odd", way=way, kill=str(jobs.folder / "killed")), schedule="interleaved", eval=EVAL)
    # Ids that an aborted receive has left as garbage may cost a GPU its context.
    assert all("device-side assert" in line for line in findings.take())
    assert_plain_loop(result, "Odd", eval_every=2, way=way)


@pytest.mark.full
def test_a_model_may_come_compiled(jobs):
    assert_plain_loop(jobs.run(whole("CompiledGpt"), eval=EVAL), "CompiledGpt", eval_every=2)


@pytest.mark.full
def test_a_loss_may_use_the_models_parameters(jobs):
    assert_plain_loop(jobs.run(whole("KeepsModel"), pipeline={"layers_per_stage": [2, 4]}), "KeepsModel")


@pytest.mark.full
def test_what_microbatch_leaves_in_the_model_is_there_on_every_stage(jobs):
    result = jobs.run(whole("TellsItsModel"), 3, pipeline={"layers_per_stage": [1, 2, 2]})
    assert_plain_loop(result, "TellsItsModel")


@pytest.mark.full
@pytest.mark.parametrize("precision", ["full", "bf16"])
def test_dropout_depends_on_no_cut_and_a_recovery_changes_no_bit(jobs, precision):
    args = {"way": "drops_blocks_at_random", "dropout": 0.3, "dtype": "float32"}
    usual = jobs.run(whole("Odd", **args), precision=precision)
    options = {"pipeline": {"layers_per_stage": usual.record["plan"]["layers_per_stage"]}, "precision": precision}
    killed = jobs.run(whole("Odd", kill=str(jobs.folder / "killed"), **args), recompute=True, **options)
    assert_same_bits(killed.weights, usual.weights)
    if precision == "full":
        assert_close(jobs.run(whole("Odd", **args), 1).weights, usual.weights)


def first_weights(source, folder):
    save_file({name: value.clone() for name, value in source.model().state_dict().items()}, folder / "first")
    return str(folder / "first")


@pytest.mark.full
def test_a_weight_from_a_file_that_the_forward_itself_uses_again_is_trained_by_both_uses(jobs, tmp_path):
    way = "uses_parameters_itself"
    work = whole("Odd", way=way, weights=first_weights(models.Odd(way=way), tmp_path))
    assert_plain_loop(jobs.run(work), "Odd", way=way)


def test_weights_come_from_a_file_and_a_checkpoint_resumes_under_another_layout_and_is_exported(jobs, tmp_path):
    work = whole("Gpt", weights=first_weights(models.Gpt(), tmp_path))
    result = jobs.run(work, checkpoint={"every_steps": 3})
    assert result.record["plan"]["layer_names"][1:3] == ["body.blocks.0", "body.blocks.1"]
    checkpoint = result.output / "checkpoints/step-00000003"
    assert_plain_loop(jobs.resume(checkpoint, 3, work, 3), "Gpt")
    export_checkpoint(checkpoint, tmp_path / "exported", merge=False)
    model, _ = train_whole_model(models.Gpt(), steps=3)
    assert_close(load_file(tmp_path / "exported/model.safetensors"), model.state_dict(), 1e-9)


@pytest.mark.full
def test_a_datasets_tuple_is_the_models_arguments(jobs):
    source = models.FromDataset()
    examples = source.dataset()

    def microbatch(step, index):
        start = 8 * (step - 1) + 2 * index
        inputs, target = torch.utils.data.default_collate(examples[start : start + 2])
        return tuple(inputs), target

    source.microbatch = microbatch
    assert_close(jobs.run(whole("FromDataset")).weights, train_whole_model(source)[0].state_dict(), 1e-9)


@pytest.mark.full
def test_an_incident_names_the_layers_as_the_model_does(jobs):
    result = jobs.run(whole("Gpt"), faults=[{"kind": "side_stream_recv", "rank": 1, "step": 3}])
    assert "to body.norm, head" in result.incidents[0]["finding"]


@pytest.mark.full
def test_so_does_a_loss_that_is_not_finite(jobs):
    result = jobs.run(whole("Odd", way="overflows_later"), max_recoveries=0)
    assert "the output of layer 2 (body.blocks.1)" in result.record["reason"]


@pytest.mark.full
def test_a_refusal_comes_before_the_first_step(jobs):
    assert "reads model.memory" in jobs.run(whole("Warming", way="weighs_its_memory")).refusal


@pytest.mark.parametrize(
    ("way", "deeds", "options"),
    [
        ("counts", [], {"schedule": "interleaved"}),
        full("remembers_its_first", [], {"recompute": True}),
        full("caches_by_shape", [], {"schedule": "zero_bubble"}),
        full("asks_for_a_flag", ["warms_up"], {}),
    ],
    ids=str,
)
def test_what_the_forward_keeps_lasts_through_a_killed_rank_and_a_resume(jobs, tmp_path, way, deeds, options):
    source = stateful_models.Stateful(way=way, deeds=deeds)
    expected = train_whole_model(source, eval_every=2)[0].state_dict()
    work = stateful(tmp_path, way=way, deeds=deeds, kill=str(jobs.folder / "killed"))
    result = jobs.run(work, eval=EVAL, checkpoint={"every_steps": 3}, **options)
    assert [incident["kind"] for incident in result.incidents] == ["rank_died"]
    assert_close(result.weights, expected, 1e-9)
    resumed = jobs.resume(result.output / "checkpoints/step-00000003", 3, work, 3, eval=EVAL)
    assert_close(resumed.weights, expected, 1e-9)


@pytest.mark.full
def test_a_replaced_rank_still_knows_what_its_block_has_changed_in_training(jobs, tmp_path):
    work = stateful(tmp_path, way="asks_much_later", deeds=["warms_up_late"], kill=str(jobs.folder / "killed"))
    result = jobs.run(work, pipeline={"layers_per_stage": [2, 3]})
    assert result.incidents[0]["kind"] == "rank_died"
    assert "reads model.body.blocks.0.is_warm" in result.record["reason"]


@pytest.mark.full
def test_replicas_may_each_fill_the_outer_codes_cache(jobs, tmp_path):
    result = jobs.run(stateful(tmp_path, way="grows_a_table_second"), data_parallel={"ranks": 2})
    model, _ = train_whole_model(stateful_models.Stateful(way="grows_a_table_second"), microbatches=8)
    assert_close(result.weights, model.state_dict(), 1e-9)


@pytest.mark.full
def test_an_attribute_that_is_first_set_in_training_reaches_its_block_or_fails_the_job(jobs):
    args = {"deed": "sets", "block": 0, "when": "after"}
    result = jobs.run(whole("Meddling", **args), pipeline={"layers_per_stage": [2, 3]}, max_recoveries=0)
    assert "has begun to change model.body.blocks.0.shift" in result.record["reason"]
    args = {"deed": "sets", "block": 2, "when": "before"}
    assert_plain_loop(jobs.run(whole("Meddling", **args), eval=EVAL), "Meddling", eval_every=2, **args)


@pytest.mark.full
def test_a_block_that_comes_to_read_what_a_later_stage_has_always_set_fails_the_job(jobs):
    work = whole("Meddling", deed="sets", made_of="Patient", lengths=[6, 7, 8])
    result = jobs.run(work, pipeline={"layers_per_stage": [2, 3]}, max_recoveries=0)
    assert "reads model.body.blocks.0.shift" in result.record["reason"]


@pytest.mark.full
def test_a_block_on_two_stages_may_keep_a_cache_and_notes(jobs):
    args = {"deed": "leaves_a_note", "made_of": "Caching", "lengths": [6, 7, 8], "twice": True}
    options = {"data_parallel": {"ranks": 2, "sharding": "allgather"}, "recompute": True}
    result = jobs.run(whole("Meddling", **args), pipeline={"layers_per_stage": [2, 4]}, **options)
    assert_plain_loop(result, "Meddling", microbatches=8, **args)


@pytest.mark.parametrize(("way", "after"), [full("attribute", 0), full("attribute", 9), ("shared", 0)])
def test_a_recomputed_block_is_told_what_its_first_run_was(jobs, way, after):
    assert_plain_loop(jobs.run(whole("Telling", way=way, after=after), recompute=True), "Telling", way=way, after=after)
