"""Finds a whole model's layers by watching its forward, and refuses them unless they compute what the model does."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.profiling.layer_probe import plain_context
from stageward_worker.rank.rehearsal.whole_model import carry_over
from stageward_worker.rank.rehearsal.whole_model.blocks import Blocks
from stageward_worker.rank.rehearsal.whole_model.comparison import depends_on_order, difference
from stageward_worker.rank.rehearsal.whole_model.leftovers import LeftoverSearch
from stageward_worker.rank.rehearsal.whole_model.outlining import outline_of
from stageward_worker.rank.rehearsal.whole_model.recording import DIFFERENTIATES, Recording
from stageward_worker.rank.rehearsal.whole_model.runs import Case, ModelRuns
from stageward_worker.rank.rehearsal.whole_model.streaming import FREEZING
from stageward_worker.workloads.whole.outline import Outline
from stageward_worker.workloads.whole.workload import WholeModelWorkload

_ALL_OPENED = (
    "The model's blocks pass something on other than by returning it, so each stage repeats the Python code of all "
    "earlier blocks, without computing. It is faster if they return all that is used later."
)
_LIKELY_CAUSES = {
    DIFFERENTIATES: "takes a gradient through blocks that may be on other stages",
    **dict.fromkeys(FREEZING, "freezes or thaws blocks that may be on other stages"),
}


def find_layers(workload: WholeModelWorkload, context: RankContext, batch: Batch) -> tuple[Outline, list[str]]:
    """Give the workload its outline, and return that with any warnings. `batch` reads the first two micro-batches."""
    cases = [Case(batch, 0), Case(batch, 1)]
    runs, first = _first_recording(workload, context, cases[0])
    recordings = [first, runs.record(cases[1])]
    if context.job.eval:
        evaluation, recording = _record_evaluation(runs, cases[0])
        cases.append(evaluation)
        recordings.append(recording)

    first_problem = None
    for opens_all in (False, True):
        blocks = Blocks(workload.model, workload.tensors, runs.bits, recordings, opens_all=opens_all)
        try:
            outline = _adopt_outline(runs, blocks, cases, recordings)
        except BadInput as refusal:  # With all blocks opened, it may be about something that a block is free to do.
            raise first_problem or refusal from None
        problem = None if Check.MODEL in context.job.waive else _problem(runs, cases, _advice(blocks, recordings))
        if not problem:
            carry_over.check_caches(runs, blocks, recordings)
            if Check.MODEL not in context.job.waive:
                outline.harmless_uses = sorted(workload.chain.uses_of_others)
            return outline, [_ALL_OPENED] if opens_all else []
        first_problem = first_problem or problem
        gc.collect()  # No layer may be left when the next ones are made.
    assert first_problem
    raise first_problem


def outline_for_estimate(workload: WholeModelWorkload, context: RankContext, batch: Batch) -> Outline:
    """Return the layers from one forward, unchecked."""
    runs = ModelRuns(workload, context)
    recordings = [runs.record(Case(batch, 0))]
    return outline_of(Blocks(workload.model, workload.tensors, runs.bits, recordings, opens_all=False), recordings)


def _adopt_outline(runs: ModelRuns, blocks: Blocks, cases: Sequence[Case], recordings: Sequence[Recording]) -> Outline:
    outline = outline_of(blocks, recordings)
    changes = (change for recording in recordings for change in recording.changes)
    outline.changed_in_parts = carry_over.within_parts(outline, changes)
    outline.changed_anew = carry_over.changed_anew(runs, outline, cases[0])
    runs.workload.adopt(outline)
    outline.outer_changes, outline.leftovers = LeftoverSearch(runs, cases, recordings).find()
    keepers = {leftover.keeper for leftover in outline.leftovers if leftover.keeper is not None}
    if keepers and not depends_on_order(runs, cases[0], cases[1]):
        outline.only_caching = sorted(keepers)
    return outline


def _first_recording(workload: WholeModelWorkload, context: RankContext, case: Case) -> tuple[ModelRuns, Recording]:
    """Full precision gives a closer comparison, and autograd then keeps no casts. But some models need autocast."""
    plain = plain_context(context)
    runs = ModelRuns(workload, plain)
    try:
        return runs, runs.record(case)
    except Exception as error:
        raise_if_internal(error)
        if context.job.precision == "full":
            raise
    job = plain.job.model_copy(update={"precision": context.job.precision})
    runs = ModelRuns(workload, replace(plain, job=job))
    return runs, runs.record(case)


def _record_evaluation(runs: ModelRuns, training: Case) -> tuple[Case, Recording]:
    """An evaluation may count on what training has left, such as an observer's scale."""
    case = Case(replace(training.batch, training=False, read=_evaluation_reader(runs.context)), 0)
    try:
        return case, runs.record(case)
    except Exception as error:
        raise_if_internal(error)
    case = case._replace(after=training)
    return case, runs.record(case)


def _evaluation_reader(context: RankContext) -> Any:
    def read(index: int) -> Any:
        context.seeds.all_for("data", 0, index)
        return context.workload.eval_microbatch(index)

    return read


def _advice(blocks: Blocks, recordings: Sequence[Recording]) -> str:
    """Say what to do if the layers differ from the model."""
    for deed in (deed for recording in recordings for deed in recording.deeds if blocks.is_outer(deed.call)):
        if deed.function in _LIKELY_CAUSES:
            return f"{deed.line} {_LIKELY_CAUSES[deed.function]}. Put that code into one module with those blocks"
    return "Let its blocks and its forward return all that is used later, also by loss()"


def _problem(runs: ModelRuns, cases: Sequence[Case], advice: str) -> BadInput | None:
    for _, in_one_mode in groupby(cases, lambda case: case.batch.training):
        in_turn = [one for case in in_one_mode for one in (case.after, case) if one]
        try:
            symptom = difference(runs, in_turn)
        except BadInput as refusal:
            return BadInput(str(refusal))
        except Exception as error:
            raise_if_internal(error)
            symptom = f"it raises {type(error).__name__} ({error})"
        if symptom:
            return Check.MODEL.refusal(
                f"workload: {type(runs.workload.model).__name__} is not the same when it is cut into layers: "
                f"{symptom}. {advice}, or write it as a chain of layers."
            )
    return None
