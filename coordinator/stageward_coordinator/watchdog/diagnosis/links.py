"""Tells a bad network from a bad rank. Agents try each other pairwise while a job stands still, and this reads that.

A transfer that hangs is blamed on its rank only if no byte moves and every link has been up for long enough.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.explanations import blame, when
from stageward_coordinator.watchdog.diagnosis.job_view import JobView, NodePair
from stageward_coordinator.watchdog.diagnosis.verdicts import BadNode, Diagnosis

_MOST_IN_FULL = 8
"""Up to this many nodes all try each other. In a larger job, each of the others tries only the next two."""
_PATIENCE_FOR_EACH_NODE_S = 0.002
"""It takes time to tell thousands of nodes that, so a large job has to have stood still for longer."""


class Review(NamedTuple):
    """The verdict that stands, once the links have been taken into account."""

    diagnosis: Diagnosis | None
    slow_link: str = ""
    """A warning, if a transfer is overdue only because its bytes move slowly."""


def is_suspicious(job: JobView, diagnosis: Diagnosis | None) -> bool:
    """Whether the network may be at fault, so that the agents should be trying each other."""
    if diagnosis:
        return diagnosis.incident.kind == "stuck_transfer"
    return job.idle_s > deadlines.SUSPICIOUS_S or any(view.node_may_be_gone for view in job.unusual)


def pairs_to_try(job: JobView, diagnosis: Diagnosis | None, witnesses: Sequence[str]) -> set[NodePair]:
    """`witnesses` are nodes outside the job. They tell a node that is cut off from one bad link between two."""
    suspects = [job.ranks[rank].node for rank in (diagnosis.ends if diagnosis else ())]
    suspects += [view.node for view in job.unusual if view.node_may_be_gone or view.report.link_error]
    nodes = list(dict.fromkeys([*suspects, *(view.node for view in job.ranks)]))
    core = nodes[:_MOST_IN_FULL]
    pairs = set(permutations(core, 2)) | {(witness, node) for witness in witnesses for node in core}
    is_brief = not diagnosis and job.idle_s < deadlines.SUSPICIOUS_S + _PATIENCE_FOR_EACH_NODE_S * len(nodes)
    for index in range(len(core), 0 if is_brief else len(nodes)):
        pairs |= {(nodes[index], nodes[(index + step) % len(nodes)]) for step in (1, 2)}
    return pairs


def review(job: JobView, diagnosis: Diagnosis | None) -> Review:
    if diagnosis and diagnosis.incident.kind not in ("stuck_transfer", "unexplained_stall"):
        return Review(diagnosis)
    if diagnosis and diagnosis.has_timed_out:
        return Review(next(_broken(job, deadlines.LINK_ERROR_S), diagnosis))
    patience_s = job.timeouts.transfer_s
    if diagnosis and (ends := [job.ranks[rank] for rank in diagnosis.ends]):
        quiet_s = min(view.quiet_s for view in ends)
        if quiet_s < patience_s:
            nodes = sorted({view.node for view in ends})
            where = f"between nodes {' and '.join(nodes)}" if len(nodes) == 2 else f"of node {ends[0].node}"
            warning = (
                f"Slow link: transfers {where} take far longer than they did. Their bytes move, so the job goes on."
            )
            return Review(None, warning * (quiet_s < deadlines.REST_S and len(nodes) > 1))
    outage_s = deadlines.OUTAGE_FACTOR * patience_s
    if (diagnosis or job.idle_s > patience_s) and (broken := next(_broken(job, outage_s), None)):
        return Review(broken)
    return Review(None if diagnosis and _may_yet_arrive(job, diagnosis) else diagnosis)


def _may_yet_arrive(job: JobView, diagnosis: Diagnosis) -> bool:
    """Whether a transfer may only be waiting out an outage. A link that comes and goes excuses it for a while."""
    ends = [job.ranks[rank] for rank in diagnosis.ends]
    waited_s = min([diagnosis.incident.stalled_s, *(view.quiet_s for view in ends)])
    limit_s = deadlines.STALL_S + deadlines.OUTAGE_FACTOR * job.timeouts.transfer_s
    is_down = any(state and not state.up for state in job.links.values())  # If that lasts, the link is blamed.
    if diagnosis.incident.kind != "stuck_transfer" or (waited_s > limit_s and not is_down):
        return False
    return any(view.report.resending for view in ends) or not _are_sound(job)


def _are_sound(job: JobView) -> bool:
    """After an outage, TCP takes about as long again before it next tries to send."""
    nodes, patience_s = {view.node for view in job.ranks}, job.timeouts.transfer_s
    return all(
        state and state.up and (not state.outage_s or state.for_s > state.outage_s + patience_s + deadlines.PROBE_S)
        for pair, state in job.links.items()
        if nodes.issuperset(pair)
    )


def _broken(job: JobView, limit_s: float) -> Iterator[Diagnosis]:
    """Blame a node whose links have been down for longer than `limit_s`."""
    ranks_on = Counter(view.node for view in job.ranks)
    heard = {view.node for view in job.ranks if view.node_is_heard}
    down = {pair: state.for_s for pair, state in job.links.items() if state and not state.up}
    if not (own := sorted(pair for pair, for_s in down.items() if for_s > limit_s and heard.issuperset(pair))):
        return
    unreached: dict[str, set[str]] = {}
    for one, other in down:
        unreached.setdefault(one, set()).add(other)
        unreached.setdefault(other, set()).add(one)
    # Of the two ends of a single bad link, the one that costs less to move goes.
    node = max({end for pair in own for end in pair}, key=lambda end: (len(unreached[end]), -ranks_on[end], end))
    peers, down_s = sorted(unreached[node]), max(down[pair] for pair in own if node in pair)
    view = next(view for view in job.ranks if view.node == node)
    if len(peers) > 1:
        cause = f"it has been cut off from {', '.join(peers[:-1])} and {peers[-1]} for {down_s:.1f} s."
        incident = blame(job, "node_lost", view, f"Node {node} lost {when(view)}: {cause}", down_s)
    else:
        cause = f"the link between nodes {' and '.join(sorted([node, *peers]))} has been down for {down_s:.1f} s."
        incident = blame(job, "stuck_transfer", view, f"Stuck transfer {when(view)}: {cause}", down_s)
    incident.ranks = [each.rank for each in job.ranks if each.node == node]
    yield Diagnosis(incident, bad_node=BadNode(node, incident.summary, tuple(peers)))
