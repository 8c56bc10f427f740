"""A script with `min_nodes` in a cluster, whose agents are made up."""

import asyncio

from stageward.spec.script_job import ScriptJob
from stageward_coordinator.watchdog import deadlines
from tests.coordinator.watchdog.jobs.test_supervisor import Site


def test_it_starts_on_the_nodes_that_there_are_and_grows_under_a_new_coordinator_without_a_restart(monkeypatch):
    monkeypatch.setattr(deadlines, "SPARE_S", 0.05)
    monkeypatch.setattr(deadlines, "GROW_S", 0.05)
    site = Site()
    site.stored.spec.job = ScriptJob.parse({"script": {"command": "train.py", "nodes": 4, "min_nodes": 2}})

    def sizes():
        assignments = [assignment for node in site.nodes for assignment in node.assignments.values()]
        names = ("WORLD_SIZE", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
        return {tuple(assignment.environment[name] for name in names) for assignment in assignments}

    async def run():
        async with site.supervised():
            await site.until(lambda: site.record.shrunk_to == "2 of its 4 nodes")
            assert (sizes(), site.record.ranks) == ({("2", "2", "0")}, 2)
        async with site.supervised(taken_over=True):
            site.attach("c")
            await site.until(lambda: site.record.shrunk_to == "3 of its 4 nodes")
            assert (sizes(), site.record.ranks, site.record.incidents) == ({("3", "3", "0")}, 3, [])

    asyncio.run(run())
