"""Makes a safe plan of one that is not."""

from stageward.errors import BadInput
from stageward.lowering import Routing, lower
from stageward.plan import Plan
from stageward.schedule import CyclicOrder
from stageward.validity import schedule_flaws


class Irreparable(BadInput):
    """The fault lies in the compute order, which a repair keeps."""


def repaired(plan: Plan) -> Plan:
    """The same compute order. Transfers that were all on the default stream of a rank stay there."""
    for flaw in schedule_flaws(plan.schedule):
        raise Irreparable(flaw.message)
    cut = plan.layers_per_stage
    if cut is not None and (len(cut) != plan.schedule.stages or min(cut) < 1):
        raise Irreparable("layers_per_stage does not match the stages, and only you know which is right.")
    try:
        return lower(plan.schedule, Routing.of_plan(plan), cut)
    except CyclicOrder as cycle:
        raise Irreparable(str(cycle)) from None
