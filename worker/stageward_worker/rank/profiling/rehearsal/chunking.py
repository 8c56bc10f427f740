"""Checks the workload's claim that its last layer and its loss treat each token alone."""

from stageward.errors import BadInput
from stageward_worker.rank.pipeline.chunks import chunk_count
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.profiling.rehearsal.trial import LayerTrial


def check_chunking(trial: LayerTrial, target: object, findings: Findings) -> None:
    """Let the job work in chunks if the result does not depend on where they are cut. The whole is never computed."""
    tokens = trial.context.workload.loss_chunk_tokens(on_gpu=trial.context.device.type == "cuda")
    if not tokens:
        return
    if _cuts_agree(trial, target, tokens):
        findings.loss_chunk_tokens = tokens
    else:
        findings.warn(
            trial.index,
            "or the loss keeps state, draws random numbers or does not treat each token alone. So it runs on whole "
            "micro-batches despite loss_chunk_tokens.",
        )


def _cuts_agree(trial: LayerTrial, target: object, tokens: int) -> bool:
    count = chunk_count(target, tokens)
    sizes = (*(tokens >> shift for shift in range(1, tokens.bit_length())), *(tokens << n for n in range(32)))
    other_size = next((size for size in sizes if chunk_count(target, size) != count), None)
    if other_size is None:  # The rows have one position each, so there is nothing to compare.
        return False
    try:
        one, other = (trial.play("F0 B0", chunk_tokens=size) for size in (tokens, other_size))
    except BadInput:
        raise
    except Exception:  # If the layer fails on whole micro-batches too, that is raised next.
        return False
    return not (trial.outputs_differ(one, other) or trial.differing_gradient(one, other) or one.carrier())
