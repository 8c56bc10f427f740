"""What `stageward launch` lets others see: its link, and the traffic by which its nodes meet."""

import asyncio
import io
import json
import socket

import pytest

from stageward_cli import terminal
from stageward_cli.launch.peers import Peer, WrongToken
from stageward_coordinator.tokens import Tokens

TOKEN, HANDED_OUT = "the user's token", "the agents' token"


@pytest.mark.parametrize(("is_terminal", "role"), [(True, "operator"), (False, "viewer")])
def test_only_a_terminal_gets_the_operators_token(monkeypatch, is_terminal, role):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert terminal.dashboard_link("http://a", "7", TOKEN) == f"http://a/jobs/7#token={Tokens(TOKEN).by_role[role]}"


async def connected():
    """Two ends, each with a list of the lines that it has sent."""
    peers = [Peer(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
    for peer in peers:
        peer.sent, write = [], peer.writer.write
        peer.writer.write = lambda line, peer=peer, write=write: peer.sent.append(line) or write(line)
    return peers


async def meet(others_token=TOKEN):
    first, other = await connected()
    try:
        assert await asyncio.gather(first.admit(TOKEN), other.introduce(others_token)) == [True, True]
        first.tell(token=HANDED_OUT)
        assert await other.hear(5) == {"token": HANDED_OUT}
        first.writer.write(first.sent[-1])
        assert await other.hear(5) == {}
    finally:
        await asyncio.gather(first.close(), other.close())
    return first.sent[:-1], other.sent


def test_a_meeting_shows_no_token_and_nothing_that_another_meeting_has():
    one, another = ([*firsts, *others] for firsts, others in (asyncio.run(meet()), asyncio.run(meet())))
    secrets = [form for token in (TOKEN, HANDED_OUT) for form in (token.encode(), token.encode().hex().encode())]
    assert [secret for secret in secrets if secret in b"".join(one)] == []
    assert set(one).isdisjoint(another)


def test_another_token_is_refused():
    with pytest.raises(WrongToken, match="refused"):
        asyncio.run(meet("another"))


def test_a_recording_of_either_end_convinces_nobody():
    async def play_back():
        firsts, others = await meet()
        first, player = await connected()
        player.writer.write(b"".join(others))
        assert not await first.admit(TOKEN)
        assert [list(json.loads(line)) for line in first.sent] == [["challenge"], ["refused_token"]]
        other, second_player = await connected()
        second_player.writer.write(b"".join(firsts))
        with pytest.raises(WrongToken, match="has not proved"):
            await other.introduce(TOKEN)
        await asyncio.gather(*(peer.close() for peer in (first, player, other, second_player)))

    asyncio.run(play_back())
