"""The agreement that ends a step. No rank updates its weights before all have finished their transfers.

It is one all-gather between the hosts. Each rank adds a row of numbers, and computes the same `Commit` from all rows.
An abort can cut the all-gather so that only some ranks get the result. The others keep their gradients, and apply a
peer's commit in the next attempt.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.step_times import WAIT_KINDS
from stageward_worker.rank.pipeline.gradients import Norms, exact_sum
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.workloads.contract import layer_of

Sums = dict[str, tuple[float, float]]


class Vote(NamedTuple):
    """What each rank contributes to the commit, besides its waiting times and its gradients' squared norms.

    Every field is a float, flags too, because the vote travels in a float64 tensor.
    """

    loss_sum: float
    terms: float
    """The total of the counts that the workload's `loss` returned."""
    stop: float
    snapshot: float
    """Whether this rank can afford a snapshot. One is taken only if all can."""
    snapshot_step: float
    """The step of its newest whole snapshot."""
    timeline: float
    checkpoint_part: float
    """The `PartStatus` of this rank's part of the checkpoint under way."""
    checkpoint_again: float
    """Whether its last checkpoint has failed, and it is time for another try."""
    idle_share: float
    peak_memory_bytes: float
    sent_bytes: float
    trusts_layouts: float
    void: float
    learning_rate: float = math.nan
    has_metrics: float = False
    """Whether the workload's `loss` has returned any. Their names are not known in advance, so they travel apart."""


class DeviceTotals:
    """What the commit needs from the device. It is queued behind the step, so that one wait serves for both."""

    def __init__(self, model: Model) -> None:
        sharding = model.sharding
        self.norms = Norms({name: grad for name, grad in sharding.gradients().items() if sharding.speaks_for(name)})
        self._losses = _to_host(model.losses())
        self._metrics = {name: _to_host(pair) for name, pair in model.metrics().items()}

    def losses(self) -> tuple[float, float]:
        """Return the total of the loss's sums and that of its counts. They are valid only after a drain."""
        total, count = self._losses
        return float(total), float(count)

    def metrics(self) -> Sums:
        return as_numbers(self._metrics)


def _to_host(values: Sequence[Any]) -> list[Any]:
    return [value.to("cpu", non_blocking=True) if torch.is_tensor(value) else value for value in values]


def as_numbers(metrics: Mapping[str, Sequence[Any]]) -> Sums:
    return {name: (float(total), float(count)) for name, (total, count) in metrics.items()}


def mean_metrics(hosts: HostGroup, purpose: str, own: Sums) -> dict[str, float]:
    """Exchange the sums and counts of the workload's own metrics with all ranks, and return the means."""
    pairs: dict[str, list[list[float]]] = {}
    for metrics in hosts.gather_json(purpose, own):
        for name, pair in metrics.items():
            pairs.setdefault(name, []).append(pair)
    totals = {name: [exact_sum(column) for column in zip(*rows, strict=True)] for name, rows in pairs.items()}
    return {name: total / count if count else math.nan for name, (total, count) in totals.items()}


def agree(
    model: Model,
    hosts: HostGroup,
    step: int,
    vote: Vote,
    squares: dict[str, float],
    waited_s: Mapping[str, float],
    metrics: Sums | None = None,
) -> tuple[pb.Commit | None, list[Vote]]:
    """Exchange votes with all ranks, and return the commit and the votes.

    The commit is None if any rank has voided the step. If the loss or a gradient is not finite, it skips the step.
    `squares` has the squared norm of each gradient that this rank counts.
    """
    # Squares travel as one sum for each layer, so the norm does not depend on how the layers are cut into stages.
    terms: list[list[float]] = [[] for _ in range(model.context.workload.num_layers)]
    for name, square in squares.items():
        terms[layer_of(name)].append(square)
    # From here on a peer may commit even if this rank is aborted, and this rank must then be able to roll forward.
    model.holds_gradients = True
    rows = hosts.gather(
        "the commit",
        torch.tensor([*vote, *(waited_s[kind] for kind in WAIT_KINDS), *map(exact_sum, terms)], dtype=torch.float64),
    )
    cast, waits, by_rank = rows.split([len(vote), len(WAIT_KINDS), len(terms)], dim=1)
    votes = [Vote(*row) for row in cast.tolist()]
    if any(b.void for b in votes):
        return None, votes
    by_layer = by_rank.sum(dim=0).tolist()

    total, count = exact_sum([b.loss_sum for b in votes]), exact_sum([b.terms for b in votes])
    norm = math.sqrt(exact_sum(by_layer))
    if skips := not (math.isfinite(count) and (count == 0 or math.isfinite(total + norm))):
        count = 0
    last, snapshot_steps = model.state.committed, {int(b.snapshot_step) for b in votes}
    commit = pb.Commit(
        step=step,
        loss=total / count if count else None,
        count=count,
        grad_norm=norm / count if count else 0.0,
        skips=skips,
        skipped=last.skipped + skips,
        snapshot=all(b.snapshot for b in votes),
        kept_snapshot_step=snapshot_steps.pop() if len(snapshot_steps) == 1 else last.kept_snapshot_step,
        checkpoint=any(b.checkpoint_again for b in votes),
        timeline=all(b.timeline for b in votes),
        stop=any(b.stop for b in votes),
        idle_share=sum(b.idle_share for b in votes) / len(votes),
        peak_memory_mb=max(b.peak_memory_bytes for b in votes) / 2**20,
        sent_bytes=int(sum(b.sent_bytes for b in votes)),
        waited_s=dict(zip(WAIT_KINDS, waits.mean(dim=0).tolist(), strict=True)),
        learning_rate=max((b.learning_rate for b in votes if math.isfinite(b.learning_rate)), default=None),
        metrics=mean_metrics(hosts, "the commit", metrics or {}) if any(b.has_metrics for b in votes) else None,
    )
    return commit, votes
