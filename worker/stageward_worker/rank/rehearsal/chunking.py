"""Checks the workload's claim that its last layer and its loss treat each token alone."""

from collections.abc import Sequence
from math import isclose

from stageward.errors import BadInput
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.trial import LayerTrial
from stageward_worker.rank.speed.chunks import chunk_count
from stageward_worker.rank.state.objects import Change


def check_chunking(trial: LayerTrial, target: object, writes: Sequence[Change], findings: Findings) -> None:
    """Let the job work in chunks if the result does not depend on where they are cut. The whole is never computed.

    `writes` is what the earlier layers have written to the outside state.
    """
    tokens = trial.context.workload.loss_chunk_tokens(on_gpu=trial.context.device.type == "cuda")
    if not tokens:
        return
    if _cuts_agree(trial, target, writes, tokens):
        findings.loss_chunk_tokens = tokens
    else:
        findings.warn(
            trial.index,
            "or the loss keeps state, draws random numbers, or has a result or a metric that is no sum over tokens. "
            "So it runs on whole micro-batches despite loss_chunk_tokens.",
        )


def _cuts_agree(trial: LayerTrial, target: object, writes: Sequence[Change], tokens: int) -> bool:
    other_size = _size_with_other_cuts(target, tokens)
    if other_size is None:  # The rows have one position each, so there is nothing to compare.
        return False
    try:
        one = trial.run("F0 B0", given=writes, chunk_tokens=tokens)
        other = trial.run("F0 B0", given=writes, chunk_tokens=other_size)
    except BadInput:
        raise
    except Exception:  # If the layer fails on whole micro-batches too, that is raised next.
        return False
    if one.changed_state_name() or one.sums.keys() != other.sums.keys() or trial.differing_gradient(one, other):
        return False
    for name, (total, count) in one.sums.items():
        other_total, other_count = other.sums[name]
        if not isclose(total, other_total, rel_tol=10 * trial.tolerance):
            return False
        # Counts are held to full precision even under bf16, as a token that is lost at each cut changes little else.
        if not isclose(count, other_count, rel_tol=1e-6):
            return False
    return True


def _size_with_other_cuts(target: object, tokens: int) -> int | None:
    """Return a number of tokens that gives another number of chunks, a smaller one if possible."""
    smaller: list[int] = [tokens // 2**power for power in range(1, tokens.bit_length())]
    larger: list[int] = [tokens * 2**power for power in range(32)]
    count = chunk_count(target, tokens)
    for size in smaller + larger:
        if chunk_count(target, size) != count:
            return size
    return None
