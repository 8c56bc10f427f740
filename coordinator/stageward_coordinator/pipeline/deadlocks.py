"""Finds a cycle of waits among ranks that were all seen standing still at the same time."""

from functools import partial

from stageward.plans.ops import COMPUTE, Op
from stageward.plans.waits import Standoff, find_cycle
from stageward_coordinator.diagnosis.job_view import JobView, RankView

TOGETHER_S = 0.35
"""Reports arrive at different times. A cycle is real only if all its ranks' standstills overlap by this much."""
IN_DRIVER_S = 5.0
"""A host that has been issuing one op for this long is taken to wait for the transfers before it, as a launch may."""


def find_deadlock(scene: JobView) -> tuple[RankView, list[Standoff]] | None:
    """A cycle, and one of its ranks."""
    if scene.training is None or scene.training.safe:  # A safe plan has no cycle, even in one queue.
        return None
    for view in scene.ranks:
        if _stands_still(view) and not view.report.evaluating:
            cycle = find_cycle([running.op for running in view.running], partial(_obstacle, scene, view))
            members = [scene.holder(view, link.op) for link in cycle]
            if cycle and _overlap_s(members) >= TOGETHER_S:
                return members[0], cycle
    return None


def _stands_still(view: RankView) -> bool:
    is_waiting = view.working_s is None or (view.issuing and view.working_s > IN_DRIVER_S)
    return view.fresh and is_waiting and min(view.still_s, view.report.steady_s) >= TOGETHER_S


def _overlap_s(views: list[RankView]) -> float:
    """A rank stood still from `unheard_s + still_s` ago until `unheard_s` ago."""
    return min(view.unheard_s + view.still_s for view in views) - max(view.unheard_s for view in views)


def _obstacle(scene: JobView, view: RankView, op: Op) -> Op | None:
    holder, atlas = scene.holder(view, op), scene.atlas(view)
    if not _stands_still(holder) or holder.report.round != view.report.round:
        return None
    started = scene.reached(view, op)[0]
    if started and op.action not in COMPUTE:
        return None if scene.reached(view, op.partner)[0] else op.partner
    if started and not holder.issuing:
        return None
    for earlier in atlas.waits[op]:
        if not scene.reached(view, earlier)[1]:
            return earlier
    # By the plan it could run. So it shares a queue with a stream that is blocked, or waits for that in the driver.
    ahead = [running.op for running in holder.running if atlas.places[running.op] < atlas.places[op]]
    return min(ahead, key=atlas.places.__getitem__, default=None)
