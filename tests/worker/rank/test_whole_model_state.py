"""A value that a whole model passes on in Python objects is a plain loop's on every stage, or its read is refused."""

import gc
import re

import pytest

from stageward.errors import BadInput
from stageward_worker.tensors.placeholders import Placeholder
from tests.support import stateful_models as models
from tests.support.whole_stages import Found, Pipeline, marked_line

MICROBATCHES = (0, 1, 2, 3, 5, 8)
TELLS_A_LATER_BLOCK = ["posts", None, "looks"]
TELLS_IT_LATE = ["posts_late", None, "looks"]


@pytest.mark.parametrize(
    "way",
    [
        *("has_a_flag", "has_a_text", "counts", "remembers_its_first"),
        *("grows_a_table_second", "caches_by_shape", "keeps_a_window"),
        *("collects_afresh", "collects_and_clears", "collects_and_replaces"),
        *("asks_is", "asks_in", "asks_len", "asks_isinstance", "asks_is_tensor", "has_a_flag_and_a_hook"),
    ],
)
@pytest.mark.parametrize("on_one_rank", [False, pytest.param(True, marks=pytest.mark.full)])
def test_what_the_outer_code_keeps_is_there_for_the_next_microbatch(way, on_one_rank):
    pipeline = Pipeline(models.Stateful(way=way), on_one_rank=on_one_rank)
    pipeline.assert_plain_loop(MICROBATCHES)
    assert "body.blocks.0" in pipeline.workload.chain.outline.parts


@pytest.mark.parametrize(
    ("way", "deeds"),
    [
        ("asks_for_a_flag", ["warms_up"]),
        ("asks_for_a_text", ["warms_up"]),
        ("asks_for_an_integer", ["warms_up"]),
        ("saves_for_a_branch", ["warms_up"]),
        ("resets_and_asks", ["warms_up"]),
        ("through", TELLS_A_LATER_BLOCK),
        ("passes_a_context", TELLS_A_LATER_BLOCK),
        ("passes_a_librarys_object", TELLS_A_LATER_BLOCK),
        ("resets_the_board", TELLS_A_LATER_BLOCK),
        ("through", ["uses_the_table"] * 3),
        ("calls_one_twice", ["keeps_its_first"]),
    ],
    ids=str,
)
def test_what_a_block_sets_is_there_for_later_stages(way, deeds):
    Pipeline(models.Stateful(way=way, deeds=deeds)).assert_plain_loop(MICROBATCHES)


def test_a_block_whose_state_nothing_else_reads_runs_on_one_stage_only():
    found = Found(models.Stateful(deeds=["warms_up", "takes_notes", "keeps_its_first"]))
    assert (found.differences(), found.warnings) == (set(), [])


@pytest.mark.parametrize(("way", "layers"), [("grows_a_table_second", [0]), ("counts_quickly", [])])
def test_a_cache_is_told_from_state_that_makes_the_order_matter(way, layers):
    assert Found(models.Stateful(way=way)).outline.only_caching == layers


def test_no_layer_is_left_for_the_garbage_collector_to_release_in_the_middle_of_a_forward():
    gc.disable()
    try:
        workload = Found(models.Stateful(deeds=["uses_the_table", "uses_the_table", "warms_up"])).workload
        assert all(isinstance(parameter, Placeholder) for parameter in workload.model.parameters())
    finally:
        gc.enable()


def line(mark):
    return re.escape(marked_line(models, mark))


@pytest.mark.parametrize(
    ("way", "deeds", "expected"),
    [
        ("asks_ahead", [None, None, "warms_up"], rf"{line('ahead')} reads model\.body\.blocks\.2\.is_warm"),
        ("sets_a_flag_at_the_end", [], rf"{line('end')} reads model\.is_warm"),
        ("through", ["looks", None, "posts"], r"board\.level, of which layer 1 .* and layer 3 .* each have a copy"),
        ("trims_notes", ["takes_notes"], r"reads model\.body\.blocks\.0\.notes"),
        ("collects_for_ever", [], r"adds to model\.lengths each time"),
    ],
    ids=["ahead", "end", "board", "trimmed", "growth"],
)
def test_what_an_earlier_stage_would_lack_or_what_grows_is_refused_before_training(way, deeds, expected):
    with pytest.raises(BadInput, match=rf"{expected}.* chain of layers.* 'waive: \[state\]'"):
        Found(models.Stateful(way=way, deeds=deeds))
    Found(models.Stateful(way=way, deeds=deeds), waive=["state"])


@pytest.mark.parametrize(
    ("way", "deeds", "expected"),
    [
        ("asks_for_a_factor", ["warms_up_late"], r"reads model\.body\.blocks\.0\.is_warm"),
        ("asks_for_an_integer", ["counts_late"], r"reads model\.body\.blocks\.0\.choice"),
        ("asks_ahead_for_a_factor", [None, None, "warms_up_late"], rf"{line('factor')} reads .*\.2\.is_warm"),
        ("through", TELLS_IT_LATE, r"body\.blocks\.0 \(.*stateful_models\.py:\d+\) changes .*\.board"),
        ("passes_a_context", TELLS_IT_LATE, "changes a SimpleNamespace that it is passed"),
        ("passes_a_librarys_object", TELLS_IT_LATE, "changes a Namespace that it is passed"),
        ("resets_the_board", TELLS_IT_LATE, r"changes .*\.board"),
        ("counts_on_late", [], r"begun to change model\.calls after the layer that keeps it"),
    ],
    ids=["flag", "tensor", "ahead", "shared", "passed", "library", "outer", "kept"],
)
def test_a_change_that_begins_in_training_and_that_a_stage_would_miss_is_an_error(way, deeds, expected):
    pipeline = Pipeline(models.Stateful(way=way, deeds=deeds))
    with pytest.raises(BadInput, match=expected):
        pipeline.assert_plain_loop(MICROBATCHES)
