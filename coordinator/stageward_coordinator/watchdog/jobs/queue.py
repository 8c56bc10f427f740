"""Gives free slots to the jobs that wait for them, and tells the others why they wait."""

from collections.abc import Iterable

from stageward_coordinator.watchdog.jobs.supervisor import Supervisor
from stageward_coordinator.watchdog.nodes.registry import Nodes


def hand_out_slots(oldest_first: Iterable[Supervisor], nodes: Nodes) -> None:
    """A job gets all its slots or none. One that the cluster could not hold even if idle keeps nobody waiting.

    Nobody else gets any while a job changes its size, since they could be the very ones that it has just given up.
    """
    ahead, supervisors = None, list(oldest_first)
    for supervisor in [supervisor for supervisor in supervisors if supervisor.is_resizing] or supervisors:
        placement, record, wait = supervisor.placement, supervisor.stored.record, supervisor.recorder.waiting
        if record.ended or not (needed := len(placement.unplaced())):
            continue
        free = placement.free_room()
        # A job that already holds slots does not queue, or it could wait for one that needs those.
        if needed <= free and (placement.ranks or not ahead):
            supervisor.place()
            continue
        total = placement.room(lambda node: node.record.slots)
        needs_gpus = supervisor.stored.spec.job.device == "cuda"
        wanted = placement.describe_need()
        if placement.ranks:
            wait("spare_node", f"Waiting for a spare node: it needs {wanted}, and {free} are free.")
        elif needs_gpus and not any(node.record.gpus for node in nodes):
            lack = f"it has 'device: cuda' and needs {wanted}, and no node has a GPU"
            wait("gpus", f"Waiting for a node with GPUs: {lack}.")
        elif total < record.ranks:
            wait("nodes", f"Waiting for nodes: it needs {wanted}, and the cluster has {total}.")
        elif ahead:
            wait("earlier_job", f"Waiting behind job {ahead}.")
        else:
            wait("slots", f"Waiting for {wanted}; {free} are free.")
        ahead = ahead or (record.id if total >= record.ranks else None)
