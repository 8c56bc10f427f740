from tests.support.harness import wait_until
from tests.support.threads import Threads


def to_later_ranks(hosts):
    sent = {peer: bytes([hosts.rank, peer]) * (hosts.rank + 1) for peer in range(hosts.rank + 1, hosts.size)}
    return hosts.exchange_signed("a test", sent, {peer: 2 * (peer + 1) for peer in range(hosts.rank)})


def test_each_rank_gets_what_was_meant_for_it():
    with Threads(3, to_later_ranks) as ranks:
        assert ranks.results() == [{}, {0: b"\0\1"}, {0: b"\0\2", 1: b"\1\2\1\2"}]


def test_a_message_that_was_signed_with_another_key_is_never_returned():
    with Threads(2, to_later_ranks, keys=[b"one", b"another"]) as ranks:
        wait_until(lambda: ranks.progress[1].link_error)
        assert ranks.progress[1].link_error == "A message from rank 0 has the wrong signature."
        assert not ranks.futures[1].done()
