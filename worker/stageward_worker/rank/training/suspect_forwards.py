"""Picks the forwards in which a stage may have begun to read what another leaves in the outside state.

A read that the rehearsal has not found lies behind a branch that it has not taken. So a forward is suspect if it takes
a new branch in the user's code, or if its step's autograd graph has a new size, which shows those in a library.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stageward_worker.private_torch import nodes_made
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.objects import Change, is_user_module, is_within
from stageward_worker.rank.training.branches import Branches
from stageward_worker.rank.training.late_changes import LateChanges, Occasion

EARLY_STEP = 10
EVERY_STEPS = 200
"""A step is checked this often in any case, and each of the allowances below grows by one."""
_FREE_BRANCHES = 32
_FREE_GRAPHS = 8
"""How many forwards may be suspect for each reason. Where the data chooses the way, there is no end of new ones."""
_REHEARSED_FORWARDS = 2


class SuspectForwards:
    """Those of one rank, by their positions in the step or the evaluation.

    Following branches slows the user's Python down, so that is done only while stages have been seen to share state.
    """

    def __init__(self, model: Model, changes: LateChanges) -> None:
        self._model = model
        self._changes = changes
        self._written = model.context.findings.written
        self._occasion = Occasion(0, is_training=False)
        self.positions: set[int] = set()
        self._positions_in_next_step: set[int] = set()

        self._branches: defaultdict[bool, Branches] = defaultdict(lambda: Branches(is_user_module))
        """Those of training, and those of evaluations."""
        self._follows_until = model.step + EARLY_STEP if self._written else 0
        self._is_following = False
        self._times_branched = 0
        self._nodes_before = 0
        self._graph_sizes: set[int] = set()

    def begin(self, occasion: Occasion) -> None:
        """Call it before each run."""
        if occasion != self._occasion:
            self._occasion = occasion
            self.positions = set()
            if occasion.is_training:
                self.positions |= self._positions_in_next_step
                self._positions_in_next_step = set()
        self._is_following = occasion.step <= self._follows_until and self._allows(self._times_branched, _FREE_BRANCHES)
        self._nodes_before = nodes_made()

    def stay_alert(self) -> None:
        """Follow the branches until the next check in any case."""
        self._follows_until = self._occasion.step + EVERY_STEPS

    def put_off(self) -> None:
        """This run cannot be undone. What it has changed for the first time will have a copy in the next step."""
        if self._occasion.is_training:
            self._positions_in_next_step |= self.positions

    @contextmanager
    def around_forward(self, position: int) -> Iterator[None]:
        if not self._is_following:
            yield
            return
        branches = self._branches[self._occasion.is_training]
        known = len(branches)
        with branches.following():
            yield
        is_rehearsed = self._occasion == Occasion(1, is_training=True) and position < _REHEARSED_FORWARDS
        if len(branches) > known and not is_rehearsed:
            self._times_branched += position not in self.positions
            self.positions.add(position)
            if self._occasion.is_training:  # What it reads may have a weight that starts from zero.
                self._positions_in_next_step = {position}

    def look(self, late_changes: Sequence[Change]) -> None:
        """Call it when all of the run's work has been issued, with its changes that the rehearsal did not see."""
        step, is_training = self._occasion
        if step >= self._follows_until and any(map(self._may_be_joint, self._changes.all_writes)):
            if step > self._follows_until:
                self.positions.add(0)
            self.stay_alert()
        size = nodes_made() - self._nodes_before
        if not is_training or size in self._graph_sizes or not self._allows(len(self._graph_sizes), _FREE_GRAPHS):
            return
        is_shared = bool(self._written) or any(map(self._changes.is_shared, late_changes))
        if is_shared and self._graph_sizes and not self.positions:
            self.positions.add(0)
        self._graph_sizes.add(size)

    def _allows(self, times: int, free: int) -> bool:
        return times <= free + self._occasion.step // EVERY_STEPS

    def _may_be_joint(self, change: Change) -> bool:
        """Whether another stage may change it too, and so have no stand-in for it."""
        if self._changes.is_made_by_data(change) or not self._changes.is_shared(change):
            return False
        stages = [stage.layers.keys() for stage in self._model.stages.values()]
        own = {piece.target for piece in self._written if any(layers >= set(piece.trusted) for layers in stages)}
        return not is_within(change.target, own)
