import asyncio

import grpc

from stageward.addresses import Address
from stageward_proto import control_pb2 as pb
from stageward_proto.control_pb2_grpc import ControlServicer, add_ControlServicer_to_server
from stageward_worker.agent.link import Link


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


def test_a_closed_stream_takes_no_heartbeat_from_the_next_one():
    """Steps, log lines and stacks are each in one heartbeat alone."""

    async def main():
        coordinator, server, news = ClosesItsFirstStream(), grpc.aio.server(), asyncio.Queue()
        add_ControlServicer_to_server(coordinator, server)
        link = Link([Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))], "token")
        await server.start()

        async def heartbeats():
            yield pb.Heartbeat()
            while True:
                yield pb.Heartbeat(lines=[pb.LogLine(text=await news.get())])

        attached = asyncio.create_task(link.keep_attached(pb.Node(), heartbeats, lambda _: None))
        try:
            assert await coordinator.heard.get() == []
            news.put_nowait("first")
            news.put_nowait("second")
            assert [await coordinator.heard.get() for _ in range(2)] == [["first"], ["second"]]
        finally:
            attached.cancel()
            await server.stop(None)

    asyncio.run(asyncio.wait_for(main(), 20))
