"""Gives each stage, in a trial, what the other stages of its pipeline have left in the outside state."""

import io
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.objects import ABSENT, WHOLE, Change, is_within
from stageward_worker.rank.training.late_changes import LateChanges
from stageward_worker.rank.training.stage_writes import StageWrite, StageWrites, WriteKind, WriteTime

PURPOSE = "comparing outside state"


class TrialWrites:
    """The writes for the trials of one step. All ranks make it together, after the run in which they were noted."""

    def __init__(self, model: Model, changes: LateChanges, writes: StageWrites, hosts: HostGroup) -> None:
        self._model = model
        self._changes = changes
        self._writes = writes
        self._hosts = hosts
        self._own = writes.noted
        self._lent: list[Change] = []
        """What has been made for one of this rank's stages on behalf of another."""
        self._with_stand_ins = {index: stage.stale_state.targets for index, stage in model.stages.items()}

        offered = self._gather_offers()
        self._given = {stage: self._choose(offered, stage) for stage in model.stages}
        self.has_any_for_rank = any(self._given.values())
        wanted = {(write.rank, write.number): write for given in self._given.values() for write in given}
        own_report = list(wanted), [str(write) for write in wanted.values()]
        requests, names = zip(*hosts.gather_json(PURPOSE, own_report), strict=True)
        self.names = sorted({name for of_rank in names for name in of_rank})
        """What any rank's stages are given."""
        self._fetch(wanted.values(), requests)

    def before_data(self, stage: int) -> None:
        self._lent = []
        self._make(write for write in self._given[stage] if self._comes_before_data(write, stage))

    def begin_forward(self, stage: int) -> None:
        self._make(write for write in self._given[stage] if not self._comes_before_data(write, stage))

    def end_forward(self, stage: int) -> None:
        """Take back what this rank's other stages go on with, and leave it as an ordinary forward has."""
        for change in reversed(self._lent):
            change.undo()
        targets = {change.target for change in self._lent}
        self._make(write for write in self._own if write.stage == stage and write.target in targets)
        self._lent = []

    def _gather_offers(self) -> list[StageWrite]:
        """Return what the stages of this pipeline have left. Replicas have their own state, as under DDP."""
        rank = self._hosts.rank
        topology = self._model.context.job.topology
        peers = [topology.peer(rank, index) for index in range(topology.pipeline_ranks)]
        gathered = self._hosts.gather_json(PURPOSE, [write.model_dump() for write in self._own])
        of_others = [write for peer in peers if peer != rank for write in gathered[peer]]
        return [*self._own, *map(StageWrite.model_validate, of_others)]

    def _choose(self, offered: Sequence[StageWrite], stage: int) -> list[StageWrite]:
        """Return those that the stage could read with no stand-in to notice, in the order of a plain loop."""
        readable = [write for write in offered if write.stage != stage and self._can_reach(write)]
        # In a plain loop no stage would replace these, and with them what this rank's earlier stages have put in.
        tables = {write.target for write in self._own if write.is_new_table and write.stage < stage}
        unguarded = [write for write in readable if self._is_unguarded(write, stage)]
        unguarded = [write for write in unguarded if not (write.is_new_table and write.target in tables)]
        chosen: list[StageWrite] = []
        overwritten = set()
        for write in sorted(unguarded, key=lambda write: (write.stage < stage, write.time, write.stage))[::-1]:
            if write.target not in overwritten:
                chosen.append(write)
            if write.kind is WriteKind.VALUE:
                overwritten.add(write.target)
        return [write for write in reversed(chosen) if not self._is_outdated(write)]

    def _is_outdated(self, write: StageWrite) -> bool:
        """Whether it is an earlier write that this rank has too, or has changed in this step."""
        if write.time is not WriteTime.EARLIER:
            return False
        if any(change.target == write.target for change in self._changes.all_writes):
            return True
        alike = [own for own in self._own if own.target == write.target]
        return any(own.time is WriteTime.NOW or own.checksum == write.checksum for own in alike)

    def _can_reach(self, write: StageWrite) -> bool:
        assert self._model.untracked
        owner = self._model.untracked.object_at(write.path)
        if owner is ABSENT:
            return False
        return self._changes.has_loss or self._changes.is_in_reach(Change(write.path, owner, WHOLE, ABSENT, ABSENT))

    def _is_unguarded(self, write: StageWrite, stage: int) -> bool:
        if self._has_stand_in(write, stage):
            return write.has_identity
        return write.time is WriteTime.NOW or (write.time is WriteTime.EARLIER and write.rank != self._hosts.rank)

    def _has_stand_in(self, write: StageWrite, stage: int) -> bool:
        return is_within(write.target, self._with_stand_ins[stage])

    def _fetch(self, wanted: Iterable[StageWrite], requests: Sequence[Sequence[tuple[int, int]]]) -> None:
        """Fill in the values of the other ranks' writes. `requests` has those that each rank wants."""
        rank = self._hosts.rank
        sent = {}
        for peer, asked in enumerate(requests):
            pickles = [self._own[number].pickled for owner, number in asked if owner == rank]
            if pickles and peer != rank:
                sent[peer] = b"".join(pickles)
        by_peer = defaultdict(list)
        for write in wanted:
            if write.rank != rank:
                by_peer[write.rank].append(write)
        sizes = {peer: sum(write.size for write in writes) for peer, writes in by_peer.items()}
        for peer, data in self._hosts.exchange_signed(PURPOSE, sent, sizes).items():
            received = io.BytesIO(data)
            for write in by_peer[peer]:
                write.pickled = received.read(write.size)

    def _comes_before_data(self, write: StageWrite, stage: int) -> bool:
        """A later stage's write is there before `microbatch`, which may reset it. But a stand-in would hide it."""
        return stage == min(self._given) and write.stage > stage and not self._has_stand_in(write, stage)

    def _make(self, writes: Iterable[StageWrite]) -> None:
        for write in writes:
            change = self._writes.change_for(write)
            if change is None:
                continue
            change.redo()
            if isinstance(change.owner, torch.Tensor):  # Or discarding the trial would overlook it.
                torch.autograd.graph.increment_version(change.owner)
            if write.rank == self._hosts.rank:
                self._lent.append(change)
