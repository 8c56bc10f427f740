"""The agreement that ends a step. No rank updates its weights before all have finished their transfers.

It is one all-gather between the hosts. Each rank adds a row of numbers, and computes the same `Commit` from all rows.
An abort can cut the all-gather so that only some ranks get the result. The others keep their gradients, and apply a
peer's commit in the next attempt.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.step_times import WAIT_KINDS
from stageward_worker.rank.pipeline.model.gradients import Norms, exact_sum
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.workloads.contract import layer_of

Sums = dict[str, tuple[float, float]]
"""For each metric, the total of its sums and that of its counts."""


class Vote(NamedTuple):
    """What each rank contributes to the commit, besides its waiting times and its gradients' squared norms.

    Every field is a float, flags too, because the vote travels in a float64 tensor.
    """

    loss_sum: float
    terms: float
    """The total of the counts that the workload's `loss` returned."""
    stop: float
    """Whether this rank has been asked to save and stop."""
    snapshot: float
    """Whether this rank can afford a snapshot. One is taken only if all can."""
    snapshot_step: float
    """The step of its newest whole snapshot."""
    timeline: float
    """Whether it is time to send the dashboard a new timeline."""
    checkpoint_part: float
    """The `PartStatus` of this rank's part of the checkpoint under way."""
    checkpoint_again: float
    """Whether its last checkpoint has failed, and it is time for another try."""
    idle_share: float
    peak_memory_bytes: float
    sent_bytes: float
    trusts_shapes: float
    """Whether the next step's messages may go without an announcement of their shapes."""
    abandons_step: float
    """Whether the step has to be run again, as this rank has not computed all of it."""
    learning_rate: float = math.nan
    has_metrics: float = False
    """Whether the workload's `loss` has returned any. Their names are not known in advance, so they travel apart."""
    has_odd_output: float = False
    """Whether a layer's output is far larger than any before, which the loss need not show."""
    has_late_writes: float = False
    """Whether the step has changed outside state that the other ranks may have to hear of."""


class DeviceTotals:
    """What the commit needs from the device. It is queued behind the step, so that one wait serves for both."""

    def __init__(self, model: Model) -> None:
        sharding = model.sharding
        self.norms = Norms({name: grad for name, grad in sharding.gradients().items() if sharding.speaks_for(name)})
        self.outputs = model.checksums.output_totals()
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
    sums_by_name: dict[str, list[list[float]]] = defaultdict(list)
    for metrics in hosts.gather_json(purpose, own):
        for name, sums in metrics.items():
            sums_by_name[name].append(sums)
    means = {}
    for name, rows in sums_by_name.items():
        total = exact_sum([total for total, _ in rows])
        count = exact_sum([count for _, count in rows])
        means[name] = total / count if count else math.nan
    return means


class Tally(NamedTuple):
    """What all ranks have contributed to one commit."""

    votes: list[Vote]
    waited_s: dict[str, float]
    """The mean time that a rank's compute waited for communication, by kind."""
    squared_norm: float
    """That of the sum of all micro-batches' gradients."""


def exchange_votes(
    model: Model, hosts: HostGroup, vote: Vote, squares: Mapping[str, float], waited_s: Mapping[str, float]
) -> Tally:
    """Run the commit's all-gather. `squares` has the squared norm of each gradient that this rank counts."""
    # Squares travel as one sum for each layer, so the norm does not depend on how the layers are cut into stages.
    squares_by_layer: list[list[float]] = [[] for _ in range(model.context.workload.num_layers)]
    for name, square in squares.items():
        squares_by_layer[layer_of(name)].append(square)
    row = [*vote, *(waited_s[kind] for kind in WAIT_KINDS), *map(exact_sum, squares_by_layer)]

    # From here on a peer may commit even if this rank is aborted, and this rank must then be able to roll forward.
    model.holds_gradients = True
    rows = hosts.gather("the commit", torch.tensor(row, dtype=torch.float64))
    votes, waits, layer_squares = rows.split([len(vote), len(WAIT_KINDS), len(squares_by_layer)], dim=1)
    return Tally(
        votes=[Vote(*numbers) for numbers in votes.tolist()],
        waited_s=dict(zip(WAIT_KINDS, waits.mean(dim=0).tolist(), strict=True)),
        squared_norm=exact_sum(layer_squares.sum(dim=0).tolist()),
    )


def decide(step: int, tally: Tally, last: pb.Commit) -> pb.Commit:
    """Return the commit that follows `last`. If the loss or a gradient is not finite, it skips the step."""
    votes = tally.votes
    total = exact_sum([vote.loss_sum for vote in votes])
    count = exact_sum([vote.terms for vote in votes])
    norm = math.sqrt(tally.squared_norm)
    is_finite = math.isfinite(count) and (count == 0 or math.isfinite(total + norm))
    if not is_finite:
        count = 0
    snapshot_steps = {int(vote.snapshot_step) for vote in votes}
    learning_rates = [vote.learning_rate for vote in votes if math.isfinite(vote.learning_rate)]
    return pb.Commit(
        step=step,
        loss=total / count if count else None,
        count=count,
        grad_norm=norm / count if count else 0.0,
        skips=not is_finite,
        skipped=last.skipped if is_finite else last.skipped + 1,
        snapshot=all(vote.snapshot for vote in votes),
        kept_snapshot_step=snapshot_steps.pop() if len(snapshot_steps) == 1 else last.kept_snapshot_step,
        checkpoint=any(vote.checkpoint_again for vote in votes),
        timeline=all(vote.timeline for vote in votes),
        stop=any(vote.stop for vote in votes),
        idle_share=sum(vote.idle_share for vote in votes) / len(votes),
        peak_memory_mb=max(vote.peak_memory_bytes for vote in votes) / 2**20,
        sent_bytes=int(sum(vote.sent_bytes for vote in votes)),
        waited_s=tally.waited_s,
        learning_rate=max(learning_rates, default=None),
    )
