"""Lets the ranks agree on when to take a snapshot, which all of them have to do after the same step.

They meet in the process group's store. A collective would need a device, and would pair up with one of the script's own
if a rank has fallen out of step. A meeting that some rank does not come to is called off, for that rank too.
"""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

_FIRST_PAUSE_S = 0.0002
_LONGEST_PAUSE_S = 0.02
_CALLED_OFF = "null"


class Offer(NamedTuple):
    """What one rank brings to a meeting, or what all have agreed on."""

    step: int
    steps_to_wait: int
    """How many steps later to meet again. With 0, a snapshot is taken now."""
    whole_step: int
    """The step of the newest snapshot that is whole. The next may not overwrite it."""


def agree(offers: Sequence[Offer]) -> Offer:
    """Go by the most cautious rank. Ranks that are at different steps take no snapshot."""
    steps = {offer.step for offer in offers}
    steps_to_wait = max(offer.steps_to_wait for offer in offers)
    if len(steps) > 1:
        steps_to_wait = max(steps_to_wait, 1)
    return Offer(max(steps), steps_to_wait, min(offer.whole_step for offer in offers))


class Meetings:
    """The meetings of one training run, which every rank counts alike."""

    def __init__(self, store: dist.Store | None, rank: int, ranks: int) -> None:
        self._store = store
        self.rank = rank
        self.ranks = ranks
        self._count = 0
        self._tidied = 0
        """The keys of the meetings up to this one have been deleted."""

    def first_word(self, topic: str, own: str) -> str:
        """Return what the first rank to speak on this topic has said. This waits for nobody."""
        return self._store.compare_set(topic, "", own).decode() if self._store else own

    def hold(self, offer: Offer, patience_s: float) -> Offer | None:
        """Return what the ranks have agreed on, or None if the meeting is called off."""
        if self._store is None:
            return offer
        self._count += 1
        try:
            outcome = json.loads(self._attend(self._store, offer, patience_s))
        except dist.DistError:  # The store's rank is gone, which the script is about to find out for itself.
            return None
        if outcome is None:
            return None
        return Offer(*outcome)

    def _attend(self, store: Any, offer: Offer, patience_s: float) -> bytes:
        offers_key, arrivals_key, outcome_key = _keys(self._count)
        store.append(offers_key, json.dumps(offer) + "\n")
        if store.add(arrivals_key, 1) == self.ranks:
            offers = [Offer(*json.loads(line)) for line in store.get(offers_key).splitlines()]
            proposal = json.dumps(agree(offers))
        else:
            _await_key(store, outcome_key, patience_s)
            proposal = _CALLED_OFF
        outcome: bytes = store.compare_set(outcome_key, "", proposal)  # The first proposal holds for all.
        if self.rank == 0 and outcome.decode() != _CALLED_OFF:
            self._tidy(store)
        return outcome

    def _tidy(self, store: dist.Store) -> None:
        """Delete the keys of the earlier meetings. All ranks have come to this one, so none will read those again."""
        for number in range(self._tidied + 1, self._count):
            for key in _keys(number):
                store.delete_key(key)
        self._tidied = self._count - 1


def meetings_of_world(name: str) -> Meetings:
    """Return those of the default process group's ranks. Without such a group, a rank is alone."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Meetings(None, rank=0, ranks=1)
    world: Any = dist.group.WORLD
    store = dist.PrefixStore(f"stageward/{name}", world.get_group_store())
    return Meetings(store, dist.get_rank(), dist.get_world_size())


def _keys(number: int) -> tuple[str, str, str]:
    return f"{number}/offers", f"{number}/arrivals", f"{number}/outcome"


def _await_key(store: dist.Store, key: str, patience_s: float) -> None:
    """Poll, because the store's own wait would keep torch's threads from using it, and log an error at its time-out."""
    deadline = time.monotonic() + patience_s
    pause_s = _FIRST_PAUSE_S
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)
