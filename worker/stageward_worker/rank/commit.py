"""The agreement that ends a step. No rank updates its weights before all have finished their transfers."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.backends.hosts import Hosts
from stageward_worker.rank.gradients import Norms, exact_sum
from stageward_worker.rank.model import Model
from stageward_worker.rank.timeline import WAIT_KINDS
from stageward_worker.rank.workloads.contract import layer_of


class Ballot(NamedTuple):
    """What each rank brings, besides the squared norms of its layers' gradients."""

    loss_sum: float
    terms: float
    stop: float
    snapshot: float
    timeline: float
    checkpoint_part: float
    idle_share: float
    peak_memory_bytes: float
    sent_bytes: float
    trusts_layouts: float
    void: float


class Tally:
    """What the commit needs from the device. It is queued behind the step, so that one wait serves for both."""

    def __init__(self, model: Model) -> None:
        self.norms = Norms({name: gradient for name, gradient in model.gradients().items() if model.speaks_for(name)})
        self._losses = [v.to("cpu", non_blocking=True) if torch.is_tensor(v) else v for v in model.losses()]

    def losses(self) -> tuple[float, float]:
        """After a drain: the total of the sums, and that of the counts."""
        total, count = self._losses
        return float(total), float(count)


def agree(
    model: Model, hosts: Hosts, step: int, ballot: Ballot, squares: dict[str, float], waited_s: Mapping[str, float]
) -> tuple[pb.Commit | None, list[Ballot]]:
    """There is no commit if any rank has voided the step."""
    terms: list[list[float]] = [[] for _ in range(model.setting.workload.num_layers)]
    for name, square in squares.items():
        terms[layer_of(name)].append(square)
    model.holds_gradients = True
    rows = hosts.gather(
        "the commit",
        torch.tensor([*ballot, *(waited_s[kind] for kind in WAIT_KINDS), *map(exact_sum, terms)], dtype=torch.float64),
    )
    votes, waits, by_rank = rows.split([len(ballot), len(WAIT_KINDS), len(terms)], dim=1)
    ballots = [Ballot(*row) for row in votes.tolist()]
    if any(b.void for b in ballots):
        return None, ballots
    by_layer = by_rank.sum(dim=0).tolist()

    total, count = exact_sum([b.loss_sum for b in ballots]), exact_sum([b.terms for b in ballots])
    norm = math.sqrt(exact_sum(by_layer))
    if not (math.isfinite(count) and (count == 0 or math.isfinite(total + norm))):
        model.holds_gradients = False
        _blame(hosts, step, ballots, by_rank, squares)
    commit = pb.Commit(
        step=step,
        loss=total / count if count else None,
        count=count,
        grad_norm=norm / count if count else 0.0,
        snapshot=all(b.snapshot for b in ballots),
        timeline=all(b.timeline for b in ballots),
        stop=any(b.stop for b in ballots),
        idle_share=sum(b.idle_share for b in ballots) / len(ballots),
        peak_memory_mb=max(b.peak_memory_bytes for b in ballots) / 2**20,
        sent_bytes=int(sum(b.sent_bytes for b in ballots)),
        waited_s=dict(zip(WAIT_KINDS, waits.mean(dim=0).tolist(), strict=True)),
    )
    return commit, ballots


def _blame(hosts: Hosts, step: int, ballots: list[Ballot], by_rank: torch.Tensor, squares: dict[str, float]) -> None:
    """One rank raises: that of the loss, or else of the last layer affected, as a backward spreads it from there."""
    outcome = "The weights were not updated."
    bad_losses = [rank for rank, ballot in enumerate(ballots) if not math.isfinite(ballot.loss_sum + ballot.terms)]
    if bad_losses:
        if hosts.rank == bad_losses[0]:
            raise FloatingPointError(f"The loss of step {step} is not finite. {outcome}")
    else:
        layer, rank = max((~by_rank.isfinite()).T.nonzero().tolist(), default=(0, 0))
        if hosts.rank == rank:
            names = [name for name, square in squares.items() if layer_of(name) == layer and not math.isfinite(square)]
            raise FloatingPointError(f"The gradient of {', '.join(names)} is not finite in step {step}. {outcome}")
    hosts.cancellation.park()
