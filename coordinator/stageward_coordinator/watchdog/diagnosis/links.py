"""Tells a bad network from a bad rank. Agents try each other pairwise while a job stands still, and this reads that.

A transfer that hangs is blamed on its rank only if no byte moves and every link has been up for long enough.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations, product
from typing import NamedTuple

from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis import fabric
from stageward_coordinator.watchdog.diagnosis.bad_nodes import BadNode
from stageward_coordinator.watchdog.diagnosis.explanations import blame
from stageward_coordinator.watchdog.diagnosis.job_view import JobView, NodePair
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis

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
    """Choose which nodes try to reach which.

    `witnesses` are nodes outside the job. They tell a node that is cut off from one bad link between two.
    """
    suspects = [job.ranks[rank].node for rank in diagnosis.ends] if diagnosis else []
    suspects += [view.node for view in job.unusual if view.node_may_be_gone or view.report.link_error]
    nodes = list(dict.fromkeys([*suspects, *job.nodes]))
    tried_in_full = nodes[:_MOST_IN_FULL]
    pairs = set(permutations(tried_in_full, 2)) | set(product(witnesses, tried_in_full))
    is_brief = not diagnosis and job.idle_s < deadlines.SUSPICIOUS_S + _PATIENCE_FOR_EACH_NODE_S * len(nodes)
    if is_brief:
        return pairs
    for index in range(len(tried_in_full), len(nodes)):
        for step in (1, 2):
            pairs.add((nodes[index], nodes[(index + step) % len(nodes)]))
    return pairs


def review(job: JobView, diagnosis: Diagnosis | None) -> Review:
    """Blame a broken link in place of a rank, or drop a verdict that a slow or healing link explains."""
    if diagnosis and diagnosis.incident.kind not in ("stuck_transfer", "unexplained_stall"):
        return Review(diagnosis)
    if diagnosis and diagnosis.has_timed_out:
        return Review(_broken_link(job, deadlines.LINK_ERROR_S) or diagnosis)
    patience_s = job.timeouts.transfer_s
    if diagnosis or job.idle_s > patience_s:
        dead = fabric.dead_link(job)
        if dead or fabric.may_be_flapping(job):
            return Review(dead)
    if diagnosis and diagnosis.ends:
        ends = [job.ranks[rank] for rank in diagnosis.ends]
        quiet_s = min(view.quiet_s for view in ends)
        if quiet_s < patience_s:
            return Review(None, _slow_link_warning(ends, quiet_s))
    elif diagnosis and diagnosis.incident.kind == "unexplained_stall" and _are_bytes_moving(job):
        return Review(None)
    if diagnosis or job.idle_s > patience_s:
        broken = _broken_link(job, deadlines.OUTAGE_FACTOR * patience_s)
        if broken:
            return Review(broken)
    if diagnosis and _may_yet_arrive(job, diagnosis):
        return Review(None)
    return Review(diagnosis)


def _are_bytes_moving(job: JobView) -> bool:
    return any(view.quiet_s < deadlines.MOVING_S for view in job.ranks if view.fresh)


def _slow_link_warning(ends: Sequence[RankView], quiet_s: float) -> str:
    """Return a warning if bytes are moving just now between different nodes, or else nothing."""
    nodes = sorted({view.node for view in ends})
    if quiet_s >= deadlines.REST_S or len(nodes) == 1:
        return ""
    where = f"between nodes {' and '.join(nodes)}" if len(nodes) == 2 else f"of node {ends[0].node}"
    return f"Slow link: transfers {where} take far longer than they did. Their bytes move, so the job goes on."


def _may_yet_arrive(job: JobView, diagnosis: Diagnosis) -> bool:
    """Whether a transfer may only be waiting out an outage. A link that comes and goes excuses it for a while."""
    ends = [job.ranks[rank] for rank in diagnosis.ends]
    waited_s = min([diagnosis.incident.stalled_s, *(view.quiet_s for view in ends)])
    limit_s = deadlines.STALL_S + deadlines.OUTAGE_FACTOR * job.timeouts.transfer_s
    is_down = any(state and not state.up for state in job.links.values())  # If that lasts, the link is blamed.
    if waited_s > limit_s and not is_down:
        return False
    return any(view.report.resending for view in ends) or not _are_sound(job)


def _are_sound(job: JobView) -> bool:
    """Whether all links between the job's nodes have been up for long enough."""
    nodes = {view.node for view in job.ranks}
    for pair, state in job.links.items():
        if not nodes.issuperset(pair):
            continue
        if not (state and state.up):
            return False
        # After an outage, TCP takes about as long again before it next tries to send.
        if state.outage_s and state.for_s <= state.outage_s + job.timeouts.transfer_s + deadlines.PROBE_S:
            return False
    return True


def _broken_link(job: JobView, limit_s: float) -> Diagnosis | None:
    """Blame a node whose links have been down for longer than `limit_s`, if there is one."""
    heard = {view.node for view in job.ranks if view.node_is_heard}
    down_for_s = {pair: state.for_s for pair, state in job.links.items() if state and not state.up}
    overdue = [pair for pair, for_s in down_for_s.items() if for_s > limit_s and heard.issuperset(pair)]
    if not overdue:
        return None
    unreached: dict[str, set[str]] = {}
    for one, other in down_for_s:
        unreached.setdefault(one, set()).add(other)
        unreached.setdefault(other, set()).add(one)
    # Of the two ends of a single bad link, the one that costs less to move goes.
    ranks_on = Counter(view.node for view in job.ranks)
    candidates = {end for pair in overdue for end in pair}
    node = max(candidates, key=lambda end: (len(unreached[end]), -ranks_on[end], end))
    peers = sorted(unreached[node])
    down_s = max(down_for_s[pair] for pair in overdue if node in pair)
    on_node = [view for view in job.ranks if view.node == node]
    view = on_node[0]
    if len(peers) > 1:
        cause = f"it has been cut off from {', '.join(peers[:-1])} and {peers[-1]} for {down_s:.1f} s."
        incident = blame(job, "node_lost", view, f"Node {node} lost {job.when(view)}: {cause}", down_s)
    else:
        cause = f"the link between nodes {' and '.join(sorted([node, *peers]))} has been down for {down_s:.1f} s."
        incident = blame(job, "stuck_transfer", view, f"Stuck transfer {job.when(view)}: {cause}", down_s)
    incident.ranks = [culprit.rank for culprit in on_node]
    incident.cause = "network"
    return Diagnosis(incident, bad_node=BadNode(node, incident.summary, tuple(peers)))
