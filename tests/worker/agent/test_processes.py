import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock
from stageward_proto.transport import MAX_HISTORY
from stageward_worker.agent.pipeline_rank import RankProcess
from stageward_worker.agent.processes.rank_process import Host
from stageward_worker.snapshots.slots import Slots


def test_an_agent_does_not_grow_with_the_steps_of_its_ranks():
    process = RankProcess(
        pb.Assignment(), "127.0.0.1", Slots(), Host(AwakeClock(), lambda: None, print, lambda: None, pytest.fail)
    )

    def resident_after(steps):
        for step in range(steps):
            result = pb.StepResult(commit=pb.Commit(step=step), seconds=0.1)
            report = pb.Report(step=step, result=result, history=[result], warnings=["A warning. " * 30])
            process._hear(pb.Report.FromString(report.SerializeToString()))
            assert len(process.observe().history) == 1
        return psutil.Process().memory_info().rss

    full = resident_after(MAX_HISTORY)
    assert resident_after(30_000) - full < 2 << 20


@pytest.mark.processes
def test_a_rank_that_has_been_reaped_is_not_called_killed_before_its_fork_server_can_tell_its_exit_code():
    clock = SimpleNamespace(now=lambda: 0.0)
    process = RankProcess(
        pb.Assignment(), "127.0.0.1", Slots(), Host(clock, lambda: None, print, lambda: None, pytest.fail)
    )
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process.has_started(child.pid)
    clock.now = lambda: 5.0
    assert process.unreported_exit(patience_s=1) is None
    clock.now = lambda: 6.0
    assert process.unreported_exit(patience_s=1) == -signal.SIGKILL
