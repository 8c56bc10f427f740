"""The sizes at which a script can run: any number of whole nodes from `min_nodes` to `nodes`."""

from stageward.spec.script_job import Script
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase


class ScriptSizes:
    """Implements `ChangesSize`. Each change restarts the script, which finds the new size in its environment."""

    starts_smaller = True

    def __init__(self, script: Script, placed_ranks: int) -> None:
        """`placed_ranks` is how many ranks the job has, or 0 if it has never been placed."""
        self._script = script
        self.launch = self._launch_on(placed_ranks // script.ranks_per_node or script.nodes)

    def fewest_ranks(self) -> int:
        return self._script.fewest_nodes * self._script.ranks_per_node

    async def launch_within(self, slots: int) -> Launch | None:
        nodes = min(slots // self._script.ranks_per_node, self._script.nodes)
        return self._launch_on(nodes) if nodes >= self._script.fewest_nodes else None

    def resize(self, launch: Launch | None) -> None:
        self.launch = launch or self._launch_on(self._script.nodes)

    def can_grow_now(self, job: JobView) -> bool:
        """A rank that has to end gets only `shutdown_s` to finish its save, so growing waits for that."""
        return not any(view.done or view.phase is Phase.SAVING for view in job.ranks)

    def describe_size(self) -> str:
        nodes = self.launch.ranks // self._script.ranks_per_node
        return f"{nodes} of its {self._script.nodes} nodes" if nodes < self._script.nodes else ""

    def describe_change(self, step: int) -> str:
        size = self.describe_size() or f"all its {self._script.nodes} nodes"
        return (
            f"The script now runs on {size}, with WORLD_SIZE {self.launch.ranks}. Unless it makes up for that, its "
            "global batch changes with its size."
        )

    def _launch_on(self, nodes: int) -> Launch:
        ranks_per_node = self._script.ranks_per_node
        return Launch(nodes * ranks_per_node, ranks_per_node, pb.SCRIPT, node_for_each_group=True)
