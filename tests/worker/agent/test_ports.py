"""A reserved port is there for a script's store, and for no one else."""

import socket
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from stageward_worker.agent.script.ports import ReservedPort


@pytest.fixture
def port():
    reserved = ReservedPort()
    yield reserved
    reserved.release()


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_it_is_taken_on_every_address_until_it_is_released(port, host):
    with socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind((host, port.number))
        port.release()
        other.bind((host, port.number))


def test_nothing_listens_on_it(port):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port.number))


@pytest.mark.parametrize("use_libuv", [True, False])
def test_torchs_store_can_have_it(port, use_libuv):
    options = {"timeout": timedelta(seconds=30), "use_libuv": use_libuv}
    server = TCPStore("127.0.0.1", port.number, is_master=True, **options)
    server.set("key", "value")
    assert TCPStore("127.0.0.1", port.number, **options).get("key") == b"value"
