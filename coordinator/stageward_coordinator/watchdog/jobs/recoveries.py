"""Keeps count of a job's recoveries, and chooses the remedy for each fault. It is part of the state machine."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from stageward.spec.job import RECOVERIES_IN_A_ROW
from stageward.topology import name_ranks
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.verdicts import BadNode, Diagnosis
from stageward_coordinator.watchdog.jobs.events import Investigated, Remedy

STRIKES = 3
"""How many recoveries one node may cause within `deadlines.STRIKES_S`, before it is quarantined."""
_KEPT_ERRORS = 20


class Decision(NamedTuple):
    """What is done about one fault."""

    remedy: Remedy
    joins: bool = False
    """Whether it is dealt with as part of the recovery under way."""
    moving: tuple[int, ...] = ()
    """The ranks that have to find other slots."""
    bad_node: BadNode | None = None
    strikes: int = 0
    """How many strikes against the culprit's node outlast the job."""


@dataclass(frozen=True)
class Recoveries:
    """A recovery lasts from a fault until a step has finished. Other ranks that fail meanwhile are part of it."""

    limit: int | None
    """The job's `max_recoveries`."""
    total: int = 0
    in_a_row: int = 0
    """How many there have been since the job last got further than ever, or went on from a later step than before."""
    furthest_step: int = 0
    resumed_step: int = 0
    errors: tuple[str, ...] = ()
    """The step and the origin of the last exceptions that the job has recovered from."""
    blamed: frozenset[int] = frozenset()
    """The ranks that the recovery under way has replaced or moved."""
    moved: frozenset[int] = frozenset()
    lost_gpus: frozenset[int] = frozenset()
    began_at: float = 0
    resume_at: float = 0
    """When its back-off ends."""
    strikes: tuple[tuple[str, float], ...] = ()
    """The node and the time of each recent recovery that replaced a rank."""
    last_escape: tuple[int | None, int] | None = None
    """The rank and the step for which a node was last left. If they fail again elsewhere, no node is to blame."""
    together: bool = False
    """Whether all ranks restart together. Their steps and exceptions then say less about what the next attempt does."""

    def started(self) -> "Recoveries":
        """The ranks have been told to train. If they restart together, any further fault costs another restart."""
        return replace(self, blamed=frozenset(), moved=frozenset()) if self.together else self

    def completed(self, step: int) -> "Recoveries":
        """The job has gone on after `step`."""
        in_a_row = min(self.in_a_row, 1) if step > self.resumed_step else self.in_a_row
        nobody = frozenset[int]()
        return replace(self, blamed=nobody, moved=nobody, lost_gpus=nobody, in_a_row=in_a_row, resumed_step=step)

    def may_lose_gpus(self, ranks: tuple[int, ...]) -> bool:
        """A rank whose replacement loses its GPU too has simply died."""
        return self.lost_gpus.isdisjoint(ranks)

    def with_lost_gpus(self, ranks: tuple[int, ...]) -> "Recoveries":
        return replace(self, lost_gpus=self.lost_gpus | set(ranks))

    def decide(self, found: Investigated, now: float) -> tuple["Recoveries", Decision]:
        """Take the kind's offer, which is cheaper than a restart, unless the job has to fail."""
        diagnosis, offer = found.diagnosis, found.offer
        if offer and (offer.action == "fail" or not offer.is_incident):
            return self, Decision(offer)
        if self._has_raised_before(diagnosis) and not self.together:
            is_ours = diagnosis.incident.kind == "internal_error"
            cure = "The workload is not at fault: please report this traceback." if is_ours else "Mend the workload."
            again = f"It raised the same exception there before, so the job has failed. {cure}"
            return self, Decision(Remedy("fail", again))
        culprits = frozenset(diagnosis.culprits)
        # A node that shuts down may lose its ranks a moment before its agent.
        dealt_with = self.moved if diagnosis.incident.kind == "node_lost" else self.blamed
        joins = bool(self.blamed) and dealt_with.isdisjoint(culprits) and not (offer or diagnosis.failure)
        after = self._joined(found) if joins else self._counted(found, now)
        if not offer:
            after = replace(after, blamed=culprits | (self.blamed if joins else frozenset()))
        bad_node = diagnosis.bad_node or after._striking_node(found)
        if not joins and (exhausted := after._exhausted()):
            if bad_node and (diagnosis.bad_node or found.has_other_nodes):
                return self, Decision(Remedy("fail", exhausted), bad_node=bad_node)
            # An exception or a hang is more likely the job's own, and says little about the next job.
            may_be_hardware = diagnosis.incident.kind in ("rank_died", "rank_frozen")
            strikes = after._strikes_on(diagnosis.incident.node) if may_be_hardware else 0
            return self, Decision(Remedy("fail", exhausted), strikes=strikes)
        if offer:
            return after, Decision(offer)
        if diagnosis.moves:
            outcome = f"Moved {name_ranks(diagnosis.culprits)} to the next node with room."
            after = replace(after, moved=after.moved | culprits)
            return after, Decision(Remedy("restart", outcome), joins, diagnosis.culprits, bad_node)
        if bad_node and found.can_leave:
            moving = tuple(sorted(culprits.union(found.on_node)))
            outcome = f"Quarantined node {bad_node.name}, and moved {name_ranks(moving)} to the next node with room."
            others = tuple(strike for strike in after.strikes if strike[0] != bad_node.name)
            after = replace(after, strikes=others, last_escape=(diagnosis.incident.rank, diagnosis.incident.step))
            return after, Decision(Remedy("restart", outcome), joins, moving, bad_node)
        outcome = "Restarted all ranks." if self.together else f"Replaced {name_ranks(diagnosis.culprits)}."
        return after, Decision(Remedy("restart", outcome), joins)

    def _has_raised_before(self, diagnosis: Diagnosis) -> bool:
        return not set(self.errors).isdisjoint(_error_of(diagnosis))

    def _joined(self, found: Investigated) -> "Recoveries":
        """Ranks that fail together on several nodes say nothing about the first of those."""
        node = found.diagnosis.incident.node
        return replace(self, strikes=tuple((on, at) for on, at in self.strikes if at != self.began_at or on == node))

    def _is_strike(self, found: Investigated) -> bool:
        diagnosis, incident = found.diagnosis, found.diagnosis.incident
        if found.offer or diagnosis.moves or (diagnosis.failure and diagnosis.failure.may_pass):
            return False
        if incident.kind in ("collective_mismatch", "rank_left") or self._has_raised_before(diagnosis):
            return False
        return set(diagnosis.culprits) <= set(found.on_node) and (incident.rank, incident.step) != self.last_escape

    def _counted(self, found: Investigated, now: float) -> "Recoveries":
        incident = found.diagnosis.incident
        reached = max(found.step, incident.step - 1)
        has_lasted = self.together and now - self.began_at > deadlines.STRIKES_S
        before = 0 if reached > self.furthest_step or has_lasted else self.in_a_row
        is_prompt = found.offer or (self.together and self.limit is not None)
        strikes = tuple(strike for strike in self.strikes if now - strike[1] < deadlines.STRIKES_S)
        if incident.node and incident.rank is not None and self._is_strike(found):
            strikes += ((incident.node, now),)
        return replace(
            self,
            total=self.total + 1,
            in_a_row=before + 1,
            furthest_step=max(reached, self.furthest_step),
            errors=(self.errors + _error_of(found.diagnosis))[-_KEPT_ERRORS:],
            lost_gpus=frozenset(),
            began_at=now,
            resume_at=0 if is_prompt else now + deadlines.back_off_s(before),
            strikes=strikes,
        )

    def _exhausted(self) -> str | None:
        if self.limit is not None and self.total > self.limit:
            if self.together:
                used = f"has used all {self.limit} of its restarts" if self.limit else "may not restart"
                return f"The job has failed, as it {used} (--max-restarts, or max_recoveries in a job file)."
            return f"The job has failed, having used all {self.limit} of its max_recoveries."
        if self.limit is None and self.in_a_row > RECOVERIES_IN_A_ROW:
            return (
                f"The job has failed, having recovered {RECOVERIES_IN_A_ROW} times in a row without getting past step "
                f"{self.furthest_step}. To allow more, set max_recoveries."
            )
        return None

    def _strikes_on(self, node: str | None) -> int:
        return sum(on == node for on, _ in self.strikes)

    def _striking_node(self, found: Investigated) -> BadNode | None:
        incident = found.diagnosis.incident
        own = self._strikes_on(incident.node)
        if not (incident.node and own) or own + found.earlier_strikes < STRIKES:
            return None
        minutes = deadlines.STRIKES_S / 60
        reason = (
            f"Ranks have failed on it {STRIKES} times within {minutes:g} minutes. The last time: {incident.summary}"
        )
        return BadNode(incident.node, reason)


def _error_of(diagnosis: Diagnosis) -> tuple[str, ...]:
    """What identifies the diagnosed exception, if there is one that would only come again."""
    failure = diagnosis.failure
    return (f"{diagnosis.incident.step} {failure.origin}",) if failure and not failure.may_pass else ()
