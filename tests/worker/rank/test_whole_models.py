"""A whole model's layers are found and run in one process, where any cut can be tried."""

import re

import pytest
import torch
from safetensors.torch import save_file

from stageward.errors import BadInput
from stageward_worker.rank.own_forward.tape import Source, Tape
from stageward_worker.tensors.placeholders import Placeholder
from stageward_worker.workloads.whole.building import lacks_values
from stageward_worker.workloads.whole.workload import WholeModelWorkload
from tests.support import whole_models as models
from tests.support.matrices import sampled
from tests.support.whole_stages import Found, Pipeline, job, marked_line

RIGHT = [
    *("branches_on_data", "skips_blocks", "exits_early", "drops_blocks_at_random", "keeps_buffers", "fills_a_tensor"),
    *("uses_parameters_itself", "applies_a_function", "runs_twice", "loops", "checkpoints", "freezes_the_start"),
    *("caches_in_a_dict", "stashes_its_result", "teaches_itself", "hooks_for_a_while"),
    *("counts_its_calls", "remembers_its_first_input"),
]


def numbered(prefix, count):
    return [f"{prefix}.{number}" for number in range(count)]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("Gpt", ["body.tokens, body.positions", *numbered("body.blocks", 3), "body.norm, head"]),
        ("Moe", ["body.tokens, body.positions", *numbered("body.blocks", 3), "body.norm, head"]),
        ("Bert", ["bert.embeddings", *numbered("bert.encoder.layer", 3), "cls"]),
        ("Mixtral", ["model.embed_tokens", *numbered("model.layers", 3), "model.norm, lm_head"]),
        ("Recurrent", ["tokens", *numbered("lstms", 2), "head"]),
        ("Vit", ["patches, cls", "positions", *numbered("encoder.layers", 3), "encoder.norm, head"]),
        ("ResNet", ["conv, norm", *numbered("stage1", 2), *numbered("stage2", 2), "head"]),
        ("UNet", [*numbered("downs", 2), "middle", *numbered("ups", 2), "out"]),
        (
            "T5",
            [
                *("encoder.embed_tokens", *numbered("encoder.block", 2)),
                *("encoder.final_layer_norm, decoder.embed_tokens", *numbered("decoder.block", 2)),
                "decoder.final_layer_norm, lm_head",
            ],
        ),
    ],
)
def test_the_layers_are_the_models_own_blocks_and_compute_what_it_does(kind, names):
    found = Found(getattr(models, kind)(), eval={"every_steps": 1, "microbatches": 1})
    assert (found.differences(), found.warnings) == (set(), [])
    assert found.workload.layer_names == names


@pytest.mark.parametrize("way", sampled(RIGHT, every=4))
def test_whatever_the_forward_does_between_its_blocks_is_done_anew_for_each_microbatch(way):
    found = Found(models.Odd(way=way, dropout=0.2))
    assert found.differences(steps=(2, 3, 4)) == set()
    assert found.workload.num_layers >= 4
    assert len(found.warnings) == (way == "stashes_its_result")


def test_only_what_is_still_needed_crosses():
    assert Found(models.Gpt()).crossing_after(1) == [[6, 6], [2, 6, 16]]
    unet = Found(models.UNet())
    assert unet.crossing_after(2) == [[2, 3, 8, 8], [2, 4, 8, 8], [2, 16, 4, 4]]


def test_a_layers_results_are_in_the_order_of_their_making_even_if_one_has_a_freed_tensors_id():
    tape = Tape(None, {}, torch.device("cpu"))
    freed = [torch.zeros(()) for _ in range(100)]
    results = [torch.ones(())]
    tape.write(Source("first", "first", 0), [*freed, *results])
    del freed
    results += [torch.ones(()) for _ in range(100)]
    tape.write(Source("second", "second", 0), results[1:])
    assert list(map(id, tape.made_in(0))) == list(map(id, results))


def test_tied_parameters_are_found_and_each_name_is_exported_once():
    workload = Found(models.Gpt()).workload
    assert workload.tied == dict.fromkeys(["0.body.tokens.weight", "4.head.weight"], "0.body.tokens.weight")
    keys = [key for keys in workload.chain.saved_as.values() for key in keys]
    assert sorted(keys) == sorted(models.Gpt().model().state_dict())


def test_the_model_has_values_only_for_the_layers_that_are_held():
    workload = Found(models.ResNet()).workload

    def with_values():
        state = workload.model.state_dict(keep_vars=True)
        return {name.rsplit(".", 2)[0] for name, value in state.items() if not isinstance(value, Placeholder)}

    layer = workload.layer(2)
    assert with_values() == {"stage1.1"}
    del layer
    assert with_values() == set()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (models.Odd(way="caches_in_a_function"), r"whole_models\.py:\d+ makes between the model's blocks outlives"),
        (models.Odd(way="checkpoints_reentrantly"), r"whole_models\.py:\d+ runs body.blocks.0 in a reentrant"),
        (models.Odd(way="clamps_early"), r"changes gain in layer 0 .* after the optimizer's step"),
        (models.HiddenLoss(), r"MoeModel is not the same when it is cut into layers: its loss is"),
    ],
    ids=lambda value: getattr(value, "options", {}).get("way", ""),
)
def test_what_would_differ_from_a_plain_loop_is_refused(source, expected):
    models.cached_ramp.cache_clear()
    with pytest.raises(BadInput, match=expected):
        Found(source)


@pytest.mark.parametrize(
    ("way", "mark", "complaint"),
    [
        ("keeps_a_functions_result_later", "kept", "uses an earlier result of the autograd.Function at"),
        ("checkpoints_reentrantly_later", "later", "runs a block in a reentrant checkpoint"),
    ],
)
def test_a_function_that_a_late_branch_applies_across_a_cut_is_an_error_with_its_line(way, mark, complaint):
    found = Found(models.Odd(way=way))
    with pytest.raises(BadInput, match=re.escape(f"{marked_line(models, mark)} {complaint}")):
        found.differences()


def test_a_path_that_the_layers_cannot_take_is_an_error_with_its_line():
    found = Found(models.Odd(way="goes_back_later"))
    with pytest.raises(
        BadInput, match=re.escape(f"{marked_line(models, 'back')} uses body.blocks.0 after body.blocks.2")
    ):
        found.differences()


@pytest.mark.parametrize(
    ("way", "state"),
    [
        ("counts_only_later", "model.calls"),
        ("changes_a_shared_buffer_later", "centre"),
        ("replaces_a_buffer_later", "model.centre"),
    ],
)
def test_state_that_the_outer_code_keeps_only_later_is_an_error_and_not_lost_in_silence(way, state):
    found = Found(models.Odd(way=way))
    with pytest.raises(BadInput, match=f"has begun to change {state}"):
        found.differences()


@pytest.mark.parametrize(
    ("deed", "block", "when", "attribute"),
    [
        ("sets", 0, "after", "shift"),
        ("sets_within", 0, "after", "mlp.shift"),
        ("resets", 0, "after", "runs"),
        ("deletes", 0, "after", "is_damped"),
        ("appends", 0, "after", "shifts"),
        ("sets_an_item", 1, "after", "scales"),
        ("replaces_a_buffer", 0, "after", "level"),
        ("changes_a_tensor", 0, "after", "offset"),
        ("changes_a_tensor", 2, "before", "offset"),
        ("freezes", 0, "after", "attention.in_proj_bias.requires_grad"),
        ("freezes", 2, "before", "attention.in_proj_bias.requires_grad"),
        ("evaluates", 0, "after", "training"),
        ("evaluates", 1, "before", "training"),
        ("hooks", 0, "before", "_forward_hooks"),
        ("sets", 0, "around", "shift"),
    ],
)
def test_a_late_change_that_the_blocks_own_stage_would_lack_is_an_error(deed, block, when, attribute):
    pipeline = Pipeline(models.Meddling(deed=deed, block=block, when=when))
    with pytest.raises(BadInput, match=rf"begun to change model\.body\.blocks\.{block}\.{attribute} .* Let the block"):
        pipeline.assert_plain_loop()


@pytest.mark.parametrize("on_one_rank", [False, True])
def test_so_is_a_change_in_place_to_its_buffer(on_one_rank):
    pipeline = Pipeline(models.Meddling(deed="changes_a_buffer", block=0, when="after"), on_one_rank=on_one_rank)
    with pytest.raises(BadInput, match=r"body\.blocks\.0\.level"):
        pipeline.assert_plain_loop()


def test_so_is_a_look_at_what_has_changed_on_another_stages_block():
    pipeline = Pipeline(models.Meddling(deed="sets_within", block=2, when="before", reads=True))
    with pytest.raises(BadInput, match=r"whole_models\.py:\d+ reads model\.body\.blocks\.2\.mlp\.shift"):
        pipeline.assert_plain_loop()


@pytest.mark.parametrize(
    ("deed", "block", "when"),
    [
        ("sets", 0, "before"),
        ("sets_within", 2, "before"),
        ("resets", 1, "before"),
        ("replaces_a_buffer", 2, "before"),
        ("appends", 2, "after"),
    ],
)
@pytest.mark.parametrize("on_one_rank", [False, True])
def test_a_late_change_that_the_blocks_own_stage_makes_too_lasts(deed, block, when, on_one_rank):
    Pipeline(models.Meddling(deed=deed, block=block, when=when), on_one_rank=on_one_rank).assert_plain_loop()


@pytest.mark.parametrize(("deed", "when"), [("evaluates", "before"), ("sets", "around")])
def test_so_does_one_that_each_forward_repeats_and_a_replay_starts_without_it(deed, when):
    pipeline = Pipeline(models.Meddling(deed=deed, block=0, when=when))
    pipeline.assert_plain_loop([0, 2, 5, 8])
    pipeline.forward(1, 0)


def test_a_change_to_a_block_is_allowed_if_the_rehearsal_has_seen_it_do_no_harm_or_the_check_is_waived():
    note = {"deed": "leaves_a_note", "block": 0, "when": "after"}
    Pipeline(models.Meddling(**note, lengths=(6, 7, 8))).assert_plain_loop()
    Pipeline(models.Meddling(**note), waive=["state"]).assert_plain_loop()


ALWAYS = (6, 7, 8)


@pytest.mark.parametrize(
    ("deed", "block", "when", "kind", "attribute"),
    [
        ("sets", 0, "after", "Patient", "shift"),
        ("sets_within", 1, "after", "Patient", "mlp.shift"),
        ("evaluates", 0, "after", "Patient", "(\\w+\\.)?training"),
        ("resets", 0, "after", "Counting", "runs"),
    ],
)
def test_a_block_that_comes_to_read_what_its_stage_has_always_lacked_is_an_error(deed, block, when, kind, attribute):
    pipeline = Pipeline(models.Meddling(deed=deed, block=block, when=when, made_of=kind, lengths=ALWAYS))
    with pytest.raises(BadInput, match=rf"reads model\.body\.blocks\.{block}\.{attribute}, .* Let the block"):
        pipeline.assert_plain_loop()


@pytest.mark.parametrize(
    ("deed", "block", "when", "attribute"),
    [
        ("deletes", 0, "after", "is_damped"),
        ("appends", 0, "after", "shifts"),
        ("changes_a_tensor", 2, "before", "offset"),
    ],
)
def test_so_is_a_change_for_which_the_outer_code_has_to_read_the_attribute(deed, block, when, attribute):
    with pytest.raises(BadInput, match=rf"reads model\.body\.blocks\.{block}\.{attribute}\b"):
        Pipeline(
            models.Meddling(deed=deed, block=block, when=when, made_of="Patient", lengths=ALWAYS)
        ).assert_plain_loop()


def test_so_is_outer_code_that_comes_to_read_what_it_has_always_left_behind():
    with pytest.raises(BadInput, match=r"reads model\.calls, .* Keep it in a buffer"):
        Pipeline(models.Odd(way="looks_back_later")).assert_plain_loop()


@pytest.mark.parametrize(
    ("deed", "block", "when"), [("sets", 0, "around"), ("evaluates", 0, "before"), ("sets", 2, "after")]
)
def test_a_block_may_come_to_read_what_its_own_stage_sets(deed, block, when):
    Pipeline(models.Meddling(deed=deed, block=block, when=when, made_of="Patient", lengths=ALWAYS)).assert_plain_loop()


@pytest.mark.parametrize(
    ("options", "attribute"),
    [
        ({"deed": "sets"}, "shift"),
        ({"deed": "appends"}, "shifts"),
        ({"deed": "changes_a_buffer"}, "level"),
        ({"deed": "changes_a_tensor", "when": "before"}, "offset"),
        ({"deed": "evaluates"}, "training"),
        ({"deed": "sets", "made_of": "Patient", "lengths": ALWAYS}, "(shift|runs)"),
        ({"made_of": "Patient"}, "runs"),
        ({"made_of": "Counting"}, "runs"),
    ],
    ids=str,
)
def test_a_change_to_only_one_stages_copy_of_a_block_that_is_called_twice_is_an_error(options, attribute):
    pipeline = Pipeline(models.Meddling(**{"made_of": "Unchanging", **options}, twice=True), cuts=[2])
    with pytest.raises(BadInput, match=rf"model\.body\.blocks\.0\.{attribute}\b.* (Let the block|one stage)"):
        pipeline.assert_plain_loop()


@pytest.mark.parametrize(
    ("options", "cuts"),
    [
        ({"made_of": "Caching"}, [2]),
        ({"made_of": "Unchanging", "deed": "sets_within", "when": "before"}, [2]),
        ({"made_of": "Unchanging", "deed": "leaves_a_note", "lengths": ALWAYS}, [2]),
        ({"made_of": "Counting"}, [1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("on_one_rank", [False, True])
def test_a_block_that_is_called_twice_may_have_caches_and_notes_and_any_state_on_one_stage(options, cuts, on_one_rank):
    Pipeline(models.Meddling(**options, twice=True), cuts=cuts, on_one_rank=on_one_rank).assert_plain_loop()


@pytest.mark.parametrize(
    ("way", "attribute", "cure"),
    [
        ("weighs_a_tensor", "body.blocks.2.previous", "Let the block"),
        ("waits_for_a_count", "body.blocks.2.runs", "Let the block"),
        ("weighs_its_memory", "memory", "Keep it in a buffer"),
        ("block_weighs_a_field", "config.shift", "Keep it in a buffer"),
    ],
)
def test_a_stale_value_that_has_no_effect_yet_is_refused(way, attribute, cure):
    with pytest.raises(BadInput, match=rf"whole_models\.py:\d+ reads model\.{attribute}\b.* {cure}"):
        Found(models.Warming(way=way))


@pytest.mark.parametrize(
    ("way", "config"),
    [("block_reads_a_field", "object"), ("block_reads_a_field", "dict"), ("block_reads_a_field", "namespace")],
)
def test_a_late_use_of_a_field_that_a_block_shares_with_the_model_is_an_error(way, config):
    pipeline = Pipeline(models.Warming(way=way, config=config))
    with pytest.raises(BadInput, match=r"whole_models\.py:\d+ reads model\.config\.shift, .* Keep it in"):
        pipeline.assert_plain_loop()


def test_a_list_that_a_block_fills_and_only_a_later_stage_clears_is_refused():
    with pytest.raises(BadInput, match=r"whole_models\.py:\d+ reads model\.body\.blocks\.0\.notes"):
        Pipeline(models.Warming(way="clears_a_list")).assert_plain_loop()


@pytest.mark.parametrize(
    "way",
    [
        *("clears_a_list_first", "sets_a_field_first", "only_logs"),
        *("grows_a_table", "caches_for_one_length", "fills_a_field_once"),
        *("weighs_a_number", "block_sets_a_field"),
    ],
)
def test_state_that_is_set_in_time_or_only_logged_or_a_cache_gives_the_plain_loop(way):
    Pipeline(models.Warming(way=way)).assert_plain_loop()


def test_a_field_that_microbatch_sets_is_not_stale():
    assert Found(models.TellsItsConfig()).differences() == set()


def test_weights_serve_a_model_that_loads_itself_and_one_that_asks_its_parameters_for_their_device(tmp_path):
    models.Bert().model().save_pretrained(tmp_path / "bert")
    save_file(models.Recurrent().model().state_dict(), tmp_path / "recurrent")
    for source in (models.PretrainedBert(weights=tmp_path / "bert"), models.Recurrent(weights=tmp_path / "recurrent")):
        tensors = Found(source).workload.tensors
        assert all(lacks_values(tensor) == tensors.is_parameter(name) for name, tensor in tensors.originals.items())


def saved(folder, change=lambda state: None, files=1):
    """Weights that the model is not built with. Only one of the tied names is there."""
    state = {name: value + 0.5 for name, value in models.Gpt().model().state_dict().items() if name != "head.weight"}
    change(state)
    for number in range(files):
        save_file(dict(list(state.items())[number::files]), folder / f"part-{number}.safetensors")
    return state


def test_a_tied_weight_that_outlives_its_first_layer_is_not_read_a_second_time(tmp_path):
    saved(tmp_path)
    workload = Found(models.Gpt(weights=tmp_path)).workload
    first = workload.layer(0).get_parameter("body.tokens.weight")
    assert workload.layer(4).get_parameter("head.weight") is first


def test_weights_are_read_from_a_folder_when_a_layer_is_built(tmp_path):
    state = saved(tmp_path, files=2)
    workload = Found(models.Gpt(weights=tmp_path)).workload
    assert all(lacks_values(workload.tensors.originals[name]) for name, _ in workload.model.named_parameters())
    assert torch.equal(workload.layer(4).state_dict()["head.weight"], state["body.tokens.weight"])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda state: state.update({"body.nrom.bias": state.pop("body.norm.bias")}), "no tensor body.norm.bias.*nrom"),
        (lambda state: state.update({"body.norm.bias": torch.zeros(3)}), r"shape \[3\], and the model with \[16\]"),
        (lambda state: state.update(extra=torch.zeros(3)), "no place for: extra"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, expected):
    saved(tmp_path, change)
    with pytest.raises(BadInput, match=expected):
        WholeModelWorkload(models.Gpt(weights=tmp_path), job())


@pytest.mark.parametrize("name", ["missing", ".", "model.bin"])
def test_weights_that_are_no_safetensors_are_refused(tmp_path, name):
    torch.save({}, tmp_path / "model.bin")
    with pytest.raises(BadInput, match="safetensors"):
        WholeModelWorkload(models.Gpt(weights=tmp_path / name), job())
