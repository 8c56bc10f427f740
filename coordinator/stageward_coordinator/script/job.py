"""The script job, as the watchdog sees it."""

from collections.abc import Iterator, Sequence
from typing import cast

from stageward.spec.script_job import ScriptJob
from stageward_coordinator.records import Incident
from stageward_coordinator.script.stragglers import SampledStragglers
from stageward_coordinator.script.verdicts import WatchOnlyView, diagnose_script, slow_script
from stageward_coordinator.script.view import ScriptView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs.events import Finished, NextStep, OrderChosen, Remedy, StateLost
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_proto import control_pb2 as pb


class ScriptKind:
    """Implements `JobKind`. The script runs while the order is to train, and its only remedy is a restart."""

    progress_file = ""

    def __init__(self, stored: StoredJob, has_spares: bool) -> None:
        self._job, self._has_spares = cast(ScriptJob, stored.spec.job), has_spares
        self._supervision = stored.supervision
        group = self._job.script.ranks_per_node
        self.launch = Launch(self._job.world_size, group, pb.SCRIPT, node_for_each_group=True, restarts_together=True)
        self._used_processes = {placed.process for placed in stored.supervision.ranks}
        """Those that may have been told to train. Each runs the script once. After a takeover, any may have been."""

    async def load(self) -> None:
        pass

    def has_resumed(self) -> None:
        pass

    def close(self) -> None:
        pass

    async def next_step(self, done: pb.Order, job: ScriptView) -> NextStep:
        if done.kind == pb.Order.TRAIN:
            return Finished(complete=not job.is_told_to_stop, saved="The script was given time to end by itself.")
        # Every rank of the last attempt has ended by now, so none can still write to a checkpoint.
        used = tuple(view.rank for view in job.ranks if view.state.process in self._used_processes)
        if used:
            return StateLost(used)
        self._used_processes = {view.state.process for view in job.ranks}
        return OrderChosen(pb.Order(kind=pb.Order.TRAIN, rendezvous=job.ranks[0].report.rendezvous))

    def order_for(self, rank: int, order: pb.Order) -> pb.Order:
        return order

    def fewest_ranks(self) -> int:
        return self.launch.ranks

    async def launch_within(self, slots: int) -> Launch | None:
        return None

    def resize(self, launch: Launch | None) -> None:
        raise AssertionError("A script has only one size.")

    def describe_size(self) -> str:
        return ""

    def find_stragglers(self) -> SampledStragglers:
        return SampledStragglers()

    def view(self, ranks: Sequence[RankView]) -> ScriptView:
        form = WatchOnlyView if self._job.script.watch_only else ScriptView
        return form(ranks, self._job.timeouts)

    def diagnose(self, job: ScriptView) -> Diagnosis | None:
        return diagnose_script(job)

    def slow_work(self, job: ScriptView) -> Iterator[Incident]:
        """A stop would not wait for slow work, and a script has its `shutdown_s` whatever it is doing."""
        if not self._supervision.stopping:
            yield from slow_script(job)

    async def remedy_for(self, diagnosis: Diagnosis) -> Remedy | None:
        if diagnosis.moves and not self._has_spares:
            return Remedy("fail", "The job has failed, as it has no spare node. A coordinator can give it one.")
        return None
