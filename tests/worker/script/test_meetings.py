"""All ranks leave a meeting with the same outcome, even one that comes late."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from stageward_worker.script.keeping.meetings import Meetings, Offer, agree

READY = Offer(step=7, steps_to_wait=0, whole_step=4)


@pytest.mark.parametrize(
    ("other", "agreed"),
    [
        (READY, READY),
        (Offer(7, 5, 4), Offer(7, 5, 4)),
        (Offer(7, 0, 2), Offer(7, 0, 2)),
        (Offer(8, 0, 4), Offer(8, 1, 4)),
    ],
)
def test_the_most_cautious_rank_decides(other, agreed):
    assert agree([READY, other]) == agree([other, READY]) == agreed


@pytest.fixture
def store():
    return dist.HashStore()


@pytest.fixture
def ranks(store):
    return [Meetings(store, rank, ranks=3) for rank in range(3)]


def meet(ranks, offers):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(lambda rank, offer: rank.hold(offer, patience_s=60), ranks, offers))


def test_all_ranks_get_what_was_agreed_and_the_store_does_not_grow(ranks, store):
    assert meet(ranks, [READY, Offer(7, 3, 4), Offer(7, 0, 1)]) == [Offer(7, 3, 1)] * 3
    keys = store.num_keys()
    assert meet(ranks, [READY] * 3) == [READY] * 3
    assert store.num_keys() == keys


def test_a_meeting_that_one_rank_has_left_is_called_off_for_those_that_come_later(ranks):
    first, *late = ranks
    assert first.hold(READY, patience_s=0) is None
    assert meet(late, [READY] * 2) == [None, None]
    assert meet(ranks, [READY] * 3) == [READY] * 3


def test_the_first_word_holds_for_all(ranks):
    assert [rank.first_word("found", f"step {rank.rank}") for rank in ranks] == ["step 0"] * 3
