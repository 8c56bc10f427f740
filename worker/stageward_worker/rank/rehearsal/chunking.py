"""Checks the workload's claim that its last layer and its loss treat each token alone."""

from collections.abc import Sequence
from math import isclose

from stageward.errors import BadInput
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.trial import LayerTrial
from stageward_worker.rank.speed.chunks import chunk_count
from stageward_worker.rank.state.objects import Change


def check_chunking(trial: LayerTrial, target: object, left: Sequence[Change], findings: Findings) -> None:
    """Let the job work in chunks if the result does not depend on where they are cut. The whole is never computed.

    `left` is what the earlier layers have left in the surroundings.
    """
    tokens = trial.context.workload.loss_chunk_tokens(on_gpu=trial.context.device.type == "cuda")
    if not tokens:
        return
    if _cuts_agree(trial, target, left, tokens):
        findings.loss_chunk_tokens = tokens
    else:
        findings.warn(
            trial.index,
            "or the loss keeps state, draws random numbers, or has a result or a metric that is no sum over tokens. "
            "So it runs on whole micro-batches despite loss_chunk_tokens.",
        )


def _cuts_agree(trial: LayerTrial, target: object, left: Sequence[Change], tokens: int) -> bool:
    count = chunk_count(target, tokens)
    sizes = (*(tokens >> shift for shift in range(1, tokens.bit_length())), *(tokens << n for n in range(32)))
    other_size = next((size for size in sizes if chunk_count(target, size) != count), None)
    if other_size is None:  # The rows have one position each, so there is nothing to compare.
        return False
    try:
        one, other = (trial.play("F0 B0", given=left, chunk_tokens=size) for size in (tokens, other_size))
    except BadInput:
        raise
    except Exception:  # If the layer fails on whole micro-batches too, that is raised next.
        return False
    if one.carrier() or one.sums.keys() != other.sums.keys() or trial.differing_gradient(one, other):
        return False
    # Counts are held to full precision even under bf16, as a token that is lost at each cut changes little else.
    return all(
        isclose(total, other.sums[name][0], rel_tol=10 * trial.tolerance)
        and isclose(count, other.sums[name][1], rel_tol=1e-6)
        for name, (total, count) in one.sums.items()
    )
