"""Routes about nodes and alerts."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException

from stageward_coordinator.cluster import Cluster, Conflict
from stageward_coordinator.records import Alert, NodeView
from stageward_coordinator.rest.access import Leader
from stageward_coordinator.rest.paging import Page
from stageward_coordinator.watchdog.nodes import quarantine
from stageward_coordinator.watchdog.nodes.registry import Node

nodes = APIRouter(prefix="/nodes", tags=["Nodes"])
alerts = APIRouter(prefix="/alerts", tags=["Alerts"])


async def _node(name: str, cluster: Leader) -> Node:
    if name not in cluster.nodes.by_name:
        raise HTTPException(404, f"There is no node {name!r:.60}. `stageward nodes` shows them all.")
    return cluster.nodes.by_name[name]


TheNode = Annotated[Node, Depends(_node)]


@nodes.get("")
async def list_nodes(cluster: Leader, page: Page) -> list[NodeView]:
    return [node.view() for node in page.of(dict(sorted(cluster.nodes.by_name.items())))]


@nodes.put("/{name}/drain")
async def drain_node(node: TheNode, cluster: Leader) -> NodeView:
    """The node gets no new ranks. Those that it has run on, and are replaced elsewhere if there is room."""
    node.record.draining = True
    return await _saved(node, cluster)


@nodes.delete("/{name}/drain")
async def undrain_node(node: TheNode, cluster: Leader) -> NodeView:
    node.record.draining = False
    return await _saved(node, cluster)


@nodes.delete("/{name}/reroute")
async def clear_reroute(node: TheNode, cluster: Leader) -> NodeView:
    """Forgets that a transfer stuck on this node, so that later jobs use side streams there again."""
    node.record.rerouted = None
    return await _saved(node, cluster)


@nodes.delete("/{name}/quarantine")
async def clear_quarantine(node: TheNode, cluster: Leader) -> NodeView:
    """Lets a quarantined node take ranks again, without waiting for its check."""
    quarantine.clear(cluster.nodes, node)
    cluster.check_quarantines()
    return await _saved(node, cluster)


@nodes.delete("/{name}", status_code=204)
async def forget_node(node: TheNode, cluster: Leader) -> None:
    """Takes a node that has gone off the list."""
    if node.present or node.assignments:
        raise Conflict(f"Node {node.name} is still attached, or still holds ranks. Stop its agent first.")
    cluster.nodes.forget(node)
    await cluster.writer.flush()


async def _saved(node: Node, cluster: Cluster) -> NodeView:
    cluster.nodes.save(node)
    await cluster.writer.flush()
    return node.view()


@alerts.get("")
async def list_alerts(
    cluster: Leader, page: Page, state: Literal["firing", "resolved"] | None = None, job: str | None = None
) -> list[Alert]:
    """Newest first."""
    newest_first = dict(reversed(cluster.alerts.all.items()))
    return page.of(newest_first, lambda alert: state in (None, alert.state) and job in (None, alert.job))


async def _alert(id: str, cluster: Leader) -> Alert:
    if id not in cluster.alerts.all:
        raise HTTPException(404, f"There is no alert {id!r:.60}.")
    return cluster.alerts.all[id]


TheAlert = Annotated[Alert, Depends(_alert)]


@alerts.post("/{id}/acknowledge")
async def acknowledge_alert(alert: TheAlert, cluster: Leader) -> Alert:
    """Marks it as seen. That resolves one about an ended job or a damaged checkpoint. Others end with their cause."""
    cluster.alerts.acknowledge(alert)
    await cluster.writer.flush()
    return alert


@alerts.delete("/{id}/acknowledge")
async def unacknowledge_alert(alert: TheAlert, cluster: Leader) -> Alert:
    """Marks it as not seen after all. One that was resolved by being acknowledged fires again."""
    cluster.alerts.unacknowledge(alert)
    await cluster.writer.flush()
    return alert
