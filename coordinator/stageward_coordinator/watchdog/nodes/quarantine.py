"""Keeps ranks off a node that has proved bad, until it passes a check or someone clears it."""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta

from stageward_coordinator.records import Quarantine, now
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.nodes.registry import Node, Nodes

log = logging.getLogger(__name__)

_WATCHER = "quarantine"
_FORGOTTEN_AFTER = timedelta(days=1)


def impose(nodes: Nodes, node: Node, reason: str, unreachable: Sequence[str]) -> Quarantine:
    """A node that could not reach others is checked by trying them. Any other checks its torch and its GPUs."""
    record = node.record
    if record.quarantined_at is None or now() - record.quarantined_at > _FORGOTTEN_AFTER:
        record.quarantines = 0
    wait_s = min(deadlines.SELF_CHECK_S * 2**record.quarantines, deadlines.LONGEST_QUARANTINE_S)
    record.quarantines, record.quarantined_at = record.quarantines + (not unreachable), now()
    record.quarantine = Quarantine(
        reason=reason, unreachable=list(unreachable), check_at=now() + timedelta(seconds=wait_s)
    )
    record.strikes = []
    log.warning("Node %s is quarantined. %s", node.name, reason, extra={"node": node.name})
    nodes.save(node)
    return record.quarantine


def recent_strikes(node: Node) -> list[datetime]:
    return [at for at in node.record.strikes if (now() - at).total_seconds() < deadlines.STRIKES_S]


def add_strikes(nodes: Nodes, node: Node, count: int) -> None:
    node.record.strikes = recent_strikes(node) + [now()] * count
    nodes.save(node)


def lift(nodes: Nodes, node: Node) -> None:
    if node.record.quarantine:
        log.info("Node %s is out of quarantine.", node.name, extra={"node": node.name})
        node.record.quarantine = None
        nodes.save(node)


def check_all(nodes: Nodes) -> None:
    """Ask for the checks that are due, and lift the quarantine of each node that has passed."""
    pairs: set[tuple[str, str]] = set()
    for node in nodes:
        if not ((quarantine := node.record.quarantine) and node.present):
            continue
        if quarantine.unreachable:
            peers = [peer for name in quarantine.unreachable if (peer := nodes.by_name.get(name)) and peer.present]
            own = {pair for peer in peers for pair in ((node.name, peer.name), (peer.name, node.name))}
            pairs |= own
            if all(state and state.up and state.for_s > deadlines.HEALED_S for state in nodes.links(own).values()):
                lift(nodes, node)
        elif now() > quarantine.check_at:
            _check_self(nodes, node, quarantine)
    nodes.watch(_WATCHER, pairs)


def _check_self(nodes: Nodes, node: Node, quarantine: Quarantine) -> None:
    id = quarantine.check_at.isoformat()
    if node.heartbeat.self_check.id != id:
        node.ask_for_check(id)
    elif problem := node.heartbeat.self_check.problem:
        quarantine.check_at, quarantine.failed_check = now() + timedelta(seconds=deadlines.SELF_CHECK_S), problem
        nodes.save(node)
    else:
        lift(nodes, node)
