"""Finds the groups whose ops on a GPU the watcher cannot follow, so that the job can say that they are not watched."""

from collections.abc import Iterator, Mapping

from stageward_worker.script.watcher.calls import Calls
from stageward_worker.script.watcher.details import group_title
from stageward_worker.script.watcher.groups import DEFAULT_GROUP
from stageward_worker.script.watcher.recorders.flight import Status

_UNRECORDED_CALLS = 3
_INSTEAD = "A hang there gets an alert with the stacks, and no culprit."


def blind_spots(calls: Calls, statuses: Mapping[str, Status]) -> Iterator[str]:
    """Yield a warning for each. `statuses` has those of the back ends that have a reader."""
    for name, group in calls.groups.on_gpu().items():
        status = statuses.get(group.gpu_backend)
        is_used = len(calls.on_gpu.get(name, ())) > _UNRECORDED_CALLS and not group.blocks_host
        if group.is_in_graph:
            title = group_title(calls.groups, name) if name == DEFAULT_GROUP else "a process group"
            yield f"The script replays ops of {title} from a CUDA graph, so that group is not watched. {_INSTEAD}"
        elif status is None or (is_used and not status.is_recorded):
            yield (
                f"Ops on GPUs are not watched, as this torch's Flight Recorder does not show those of the back end "
                f"'{group.gpu_backend}'. {_INSTEAD}"
            )
