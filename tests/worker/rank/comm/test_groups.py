import torch

from stageward.streams import CollectiveKind
from stageward_worker.rank.comm.groups import MonitoredGroup
from tests.support.threads import Threads


def test_two_large_groups_that_differ_only_in_their_last_member_are_kept_apart():
    groups = [(*range(8), 8), (*range(8), 9)]

    def work(backend, hosts, progress, cancellation):
        totals = []
        for members in (each for each in groups if hosts.rank in each):
            peers = MonitoredGroup(backend, progress, "the tied weights", members)
            total = torch.tensor([float(hosts.rank)])
            peers.run(CollectiveKind.OUTSIDE_STEP, "a sum", peers.communicator.all_reduce, total)
            peers.settle()
            totals.append(total.item())
        hosts.gather("the end", torch.zeros(1))
        return totals

    with Threads(10, work) as ranks:
        assert ranks.results() == [[36, 37]] * 8 + [[36], [37]]
