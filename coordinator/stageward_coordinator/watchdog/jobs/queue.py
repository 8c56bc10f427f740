"""Gives free slots to the jobs that wait for them, and tells the others why they wait."""

from collections.abc import Iterable

from stageward.wording import first_few
from stageward_coordinator.records import WaitingFor
from stageward_coordinator.watchdog.diagnosis.bad_nodes import failing_site_check
from stageward_coordinator.watchdog.jobs.standing import quarantine_node
from stageward_coordinator.watchdog.jobs.supervisor import Supervisor
from stageward_coordinator.watchdog.nodes.registry import Nodes


def hand_out_slots(oldest_first: Iterable[Supervisor], nodes: Nodes) -> None:
    """Give each waiting job all its slots or none, in turn.

    A job that the cluster could not hold even if idle keeps nobody waiting. Nobody else gets any slots while a job
    changes its size, since they could be the very ones that it has just given up.
    """
    supervisors = list(oldest_first)
    resizing = [supervisor for supervisor in supervisors if supervisor.is_resizing]
    job_ahead = None
    for supervisor in resizing or supervisors:
        placement = supervisor.placement
        record = supervisor.stored.record
        if record.ended:
            continue
        needed = len(placement.unplaced())
        if not needed:
            continue
        free = placement.free_room()
        # A job that already holds slots does not queue, or it could wait for one that needs those.
        if needed <= free and (placement.ranks or not job_ahead):
            if _have_passed_site_check(supervisor, nodes):
                supervisor.place()
            else:
                job_ahead = job_ahead or record.id
            continue
        total = placement.room(lambda node: node.record.slots)
        if not (record.waiting_for and any(node.is_reconnecting for node in nodes)):  # The old reason is the better.
            supervisor.recorder.waiting(*_why_waiting(supervisor, nodes, job_ahead, free=free, total=total))
        if not job_ahead and total >= record.ranks:
            job_ahead = record.id


def site_check_before(job_id: str) -> str:
    """Name the purpose of the run of a site's check that comes before a job."""
    return f"start of {job_id}"


def _have_passed_site_check(supervisor: Supervisor, nodes: Nodes) -> bool:
    """Have the nodes that the job would get run the site's check, and quarantine those that fail it."""
    record = supervisor.stored.record
    purpose = site_check_before(record.id)
    problems = {node: node.site_check(purpose) for node in supervisor.placement.next_nodes()}
    for node, problem in problems.items():
        if problem:
            node.forget_site_check(purpose)
            quarantine_node(nodes, failing_site_check(node.name, problem), supervisor.recorder.alerts)
    waiting = [node.name for node, problem in problems.items() if problem != ""]
    if waiting:
        supervisor.recorder.status(record.state, f"Waiting for the health check of node {first_few(waiting)}.")
        return False
    for node in problems:
        node.forget_site_check(purpose)
    return True


def _why_waiting(
    supervisor: Supervisor, nodes: Nodes, job_ahead: str | None, *, free: int, total: int
) -> tuple[WaitingFor, str]:
    """Say what a job waits for, given how many of its ranks would fit now, and how many if the cluster were idle."""
    wanted = supervisor.placement.describe_need()
    if supervisor.placement.ranks:
        return "spare_node", f"Waiting for a spare node: it needs {wanted}, and {free} are free."
    if supervisor.stored.spec.job.device == "cuda" and not any(node.record.gpus for node in nodes):
        return "gpus", f"Waiting for a node with GPUs: it has 'device: cuda' and needs {wanted}, and no node has a GPU."
    if total < supervisor.stored.record.ranks:
        return "nodes", f"Waiting for nodes: it needs {wanted}, and the cluster has {total}."
    if job_ahead:
        return "earlier_job", f"Waiting behind job {job_ahead}."
    return "slots", f"Waiting for {wanted}; {free} are free."
