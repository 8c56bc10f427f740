"""Finds ranks that disagree about their calls of `new_group`.

Torch names a group by the count of those calls. A rank that leaves one out gives all later groups other names than
their other members do, and they wait for each other for ever.
"""

import os
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from google.protobuf.json_format import Parse

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident
from stageward_coordinator.script.explanations import in_step, incident_about
from stageward_coordinator.script.view import ScriptView, awaited, has_failed
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb

CURE = (
    "Every rank has to call new_group for every group, in the same order, even for those that it is not a member of. "
    "Take the call out of the branch, or use init_device_mesh."
)

_MOST_COMPARED = 16

_Making = pb.Makings.Making
_Counted = dict[str, _Making]
"""The groups that a rank has counted, in order, by the keys that ops have for them."""


class _Dispute(NamedTuple):
    """The first group that two sets of ranks have counted alike and made differently."""

    ranks: list[int]
    making: _Making
    other_ranks: list[int]
    other_making: _Making


def misnamed_groups(job: ScriptView) -> Iterator[Incident]:
    """Yield a mismatch if a rank waits in a group that one of its members can no longer make under that name."""
    judged: set[tuple[str, bytes]] = set()
    for view in (*filter(has_failed, job.ranks), *job.waiters):
        script = view.report.script
        for op in awaited(view):
            if script.makings and not script.may_act and (op.group, script.makings) not in judged:
                judged.add((op.group, script.makings))
                dispute = _dispute_over(job, view, op)
                if dispute:
                    yield _incident(job, view, dispute)


def _dispute_over(job: ScriptView, view: RankView, op: pb.CommOp) -> _Dispute | None:
    key = "/".join(op.group.split("/")[:2])  # Without the lane.
    ranks_of: dict[bytes, list[int]] = {}
    for member in job.partners(view, op):
        if member.current and member.report.script.makings:
            ranks_of.setdefault(member.report.script.makings, []).append(member.rank)
    own_ranks = ranks_of.pop(view.report.script.makings, [view.rank])
    own = _counted(view.report.script.makings) if ranks_of else {}
    if key not in own or own[key].is_local:
        return None
    for packed in sorted(ranks_of, key=lambda packed: len(ranks_of[packed]))[:_MOST_COMPARED]:
        others = _counted(packed)
        ranks = ranks_of[packed]
        has_gone = all(job.ranks[rank].done for rank in ranks)
        can_never_come = _differ(own[key], others[key]) if key in others else has_gone
        first = next((each for each in own if each in others and _differ(own[each], others[each])), None)
        if can_never_come and first:
            return _Dispute(_making_alike(job, first, own[first], own_ranks), own[first], ranks, others[first])
    return None


def _making_alike(job: ScriptView, key: str, making: _Making, known: list[int]) -> list[int]:
    """Add those of the group's members that agree about it, and have gone on to make more."""
    ranks = set(known)
    for rank in making.members[:_MOST_COMPARED]:
        view = job.ranks[rank]
        packed = view.report.script.makings
        its_making = _counted(packed).get(key) if view.current and packed else None
        if its_making and not _differ(making, its_making):
            ranks.add(rank)
    return sorted(ranks)


@lru_cache(64)
def _counted(packed: bytes) -> _Counted:
    makings = Parse(zlib.decompress(packed), pb.Makings(), ignore_unknown_fields=True)
    return {f"{makings.generation}/{making.number}": making for making in makings.made}


def _differ(one: _Making, other: _Making) -> bool:
    if one.is_local and other.is_local:  # Each rank has its own part of a split.
        return False
    return one.is_local != other.is_local or one.members != other.members


def _incident(job: ScriptView, waiter: RankView, dispute: _Dispute) -> Incident:
    """Blame the ranks that have left out a group that they are not in, or else the minority."""
    sides = [(dispute.ranks, dispute.making), (dispute.other_ranks, dispute.other_making)]
    is_outsider = set(dispute.ranks).isdisjoint(dispute.other_making.members)
    is_other_outsider = set(dispute.other_ranks).isdisjoint(dispute.making.members)
    has_skipped = is_outsider != is_other_outsider
    if not has_skipped:
        sides.sort(key=lambda side: len(side[0]))
    elif is_other_outsider:
        sides.reverse()
    (culprits, own), (others, theirs) = sides
    text = f"Collective mismatch{in_step(waiter)}: "
    if has_skipped:
        text += (
            f"{name_ranks(culprits)} skipped the {_describe(theirs)}, which {name_ranks(others)} called, and went on "
            f"to the {_describe(own)}. Torch names groups by counting these calls, so the members never meet."
        )
    else:
        text += (
            f"as group number {own.number}, {name_ranks(culprits)} called the {_describe(own)}, and "
            f"{name_ranks(others)} the {_describe(theirs)}."
        )
    script = waiter.report.script
    stalled_s = script.ended_s if has_failed(waiter) else script.waiting_s
    blames = has_skipped or len(culprits) < len(others)
    incident = incident_about(
        "collective_mismatch", [job.ranks[rank] for rank in culprits], text, stalled_s, blames=blames
    )
    incident.finding += f"\n{CURE}"
    incident.ops = list(dict.fromkeys(["new_group", *incident.ops]))
    return incident


def _describe(making: _Making) -> str:
    place = making.place
    where = f" at {os.path.basename(place.file)}:{place.line}" if place.file else ""
    return f"new_group of {name_ranks(making.members)}{where}"
