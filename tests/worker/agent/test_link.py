import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from stageward.addresses import Address
from stageward_proto import control_pb2 as pb
from stageward_proto.control_pb2_grpc import ControlServicer, add_ControlServicer_to_server
from stageward_worker.agent.link.stream import Link


class ClosesItsFirstStream(ControlServicer):
    def __init__(self):
        self.streams, self.heard = 0, asyncio.Queue()

    async def Attach(self, heartbeats, _):
        self.streams += 1
        await anext(heartbeats)
        yield pb.Instruction()
        async for heartbeat in heartbeats:
            if self.streams == 1:
                return
            self.heard.put_nowait([line.text for line in heartbeat.lines])


@asynccontextmanager
async def attached(heartbeats):
    coordinator, server = ClosesItsFirstStream(), grpc.aio.server()
    add_ControlServicer_to_server(coordinator, server)
    link = Link([Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))], "token")
    await server.start()
    agent = asyncio.create_task(link.keep_attached(pb.Node(), heartbeats, lambda _: None))
    try:
        async with asyncio.timeout(20):
            yield coordinator, agent
    finally:
        agent.cancel()
        await server.stop(None)


def test_a_closed_stream_takes_no_heartbeat_from_the_next_one():
    """Steps, log lines and stacks are each in one heartbeat alone."""
    news = asyncio.Queue()

    async def heartbeats():
        yield pb.Heartbeat()
        while True:
            yield pb.Heartbeat(lines=[pb.LogLine(text=await news.get())])

    async def main():
        async with attached(heartbeats) as (coordinator, _):
            assert await coordinator.heard.get() == []
            news.put_nowait("first")
            news.put_nowait("second")
            assert [await coordinator.heard.get() for _ in range(2)] == [["first"], ["second"]]

    asyncio.run(main())


def test_an_agent_that_cannot_make_a_heartbeat_fails_rather_than_falls_silent():
    async def heartbeats():
        yield pb.Heartbeat(leaving=1 / 0)

    async def main():
        async with attached(heartbeats) as (_, agent):
            await agent

    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())


def test_an_agent_with_a_standby_leaves_a_leader_that_answers_pings_and_nothing_else(monkeypatch):
    class Hangs(ControlServicer):
        async def Attach(self, *_):
            yield pb.Instruction()
            await asyncio.Event().wait()

    async def heartbeats():
        yield pb.Heartbeat()
        await asyncio.Event().wait()

    async def main():
        servers, addresses, standby = [grpc.aio.server(), grpc.aio.server()], [], ClosesItsFirstStream()
        standby.streams = 1
        for coordinator, server in zip((Hangs(), standby), servers, strict=True):
            add_ControlServicer_to_server(coordinator, server)
            addresses.append(Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0")))
            await server.start()
        agent = asyncio.create_task(Link(addresses, "token").keep_attached(pb.Node(), heartbeats, lambda _: None))
        assert await asyncio.wait_for(standby.heard.get(), 20) == []
        agent.cancel()
        await asyncio.gather(*(server.stop(None) for server in servers))

    monkeypatch.setattr("stageward_worker.agent.link.stream.NO_RECEIPT_S", 0.3)
    asyncio.run(main())


@pytest.mark.parametrize(("processes", "streams"), [([], 2), ([pb.Assignment()], 1)], ids=["idle", "busy"])
def test_an_idle_agent_makes_its_stream_anew_once_when_the_cluster_has_outgrown_its_pings(processes, streams):
    class Grown(ControlServicer):
        streams = 0

        async def Attach(self, *_):
            self.streams += 1
            yield pb.Instruction(assignments=pb.Assignments(nodes=8192, processes=processes))
            yield pb.Instruction(receipt=True)
            await asyncio.Event().wait()

    async def heartbeats():
        yield pb.Heartbeat()
        await asyncio.Event().wait()

    async def main():
        coordinator = Grown()
        server = grpc.aio.server()
        add_ControlServicer_to_server(coordinator, server)
        link = Link([Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))], "token")
        await server.start()
        obeyed = asyncio.Queue()
        agent = asyncio.create_task(link.keep_attached(pb.Node(), heartbeats, obeyed.put_nowait))
        async with asyncio.timeout(20):
            while not (await obeyed.get()).receipt:
                pass
        agent.cancel()
        await server.stop(None)
        return coordinator.streams

    assert asyncio.run(main()) == streams


def test_an_idle_agent_learns_to_wait_for_a_coordinator_that_is_swamped(monkeypatch):
    class Swamped(ControlServicer):
        async def Attach(self, *_):
            await asyncio.sleep(0.3)
            yield pb.Instruction(receipt=True)

    async def heartbeats():
        yield pb.Heartbeat()
        await asyncio.Event().wait()

    async def main():
        server = grpc.aio.server()
        add_ControlServicer_to_server(Swamped(), server)
        link = Link([Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))], "token")
        await server.start()
        obeyed = asyncio.Queue()
        agent = asyncio.create_task(link.keep_attached(pb.Node(), heartbeats, obeyed.put_nowait))
        assert (await asyncio.wait_for(obeyed.get(), 20)).receipt
        agent.cancel()
        await server.stop(None)

    monkeypatch.setattr("stageward_worker.agent.link.stream._ANSWER_TIMEOUT_S", 0.1)
    asyncio.run(main())
