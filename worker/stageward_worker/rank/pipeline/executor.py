"""Runs one rank's list of a plan: one loop, which knows no schedule by name and no device."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from stageward.plans import ops
from stageward.plans.ops import COMPUTE, RECEIVES, SENDS, Op
from stageward.plans.plan import Entry
from stageward.plans.schedule import Schedule
from stageward.plans.trace import Span
from stageward.plans.waits import waits_in
from stageward.streams import DEFAULT_STREAM, CollectiveKind
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.channels import Channel
from stageward_worker.rank.comm.groups import MonitoredGroup
from stageward_worker.rank.comm.messages import Buffer, Message
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.pipeline.stages.stage import Stage


class _Instruction(NamedTuple):
    """What the back end is given for one op."""

    work: Callable[[], None]
    waits_for: list[int]
    """The positions in the list of the ops on other streams that have to end first."""


class _Loan(NamedTuple):
    """A pool's buffer, and for how long it is in use."""

    buffer: Buffer
    last_user: int | None
    """The position in the list of the last op that uses it, or None if it has not been lent in this run."""


class Executor:
    """Turns each op of a list into a task for the back end, and manages the buffers between the ops.

    Every message lies in a `Buffer`, even between two stages of this rank. The op that produces it, by computing or by
    receiving, leaves the buffer in `_inputs` for the op that reads it. A receive for which the plan names a buffer uses
    that one. All other buffers come from pools that last from step to step, and grow to as many buffers as are in use
    at once.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        stages: Mapping[int, Stage],
        channels: Mapping[ops.ChannelId, Channel],
        backend: Backend,
        progress: Progress,
        partial_sends: MonitoredGroup | None = None,
    ) -> None:
        """With `partial_sends`, each rank of that group sends one slice of a message, and they gather it on arrival."""
        self._entries = entries
        self._stages = stages
        self._channels = channels
        self._backend = backend
        self._progress = progress
        self._partial_sends = partial_sends
        self._position = {entry.op: position for position, entry in enumerate(entries)}
        self._schedule = Schedule([[entry.op for entry in entries if entry.op.action in COMPUTE]])

        self._outgrown: list[torch.Tensor] = []
        """Memory that buffers have grown out of. Queued kernels may use it, so it is kept until the next run."""
        self._named: dict[str, Buffer] = defaultdict(partial(self._new_buffer, travels=True))
        self._pools: dict[tuple[int, str], deque[_Loan]] = defaultdict(deque)
        """For each stage and action, its buffers in the order in which they were lent."""
        self._inputs: dict[Op, Buffer] = {}
        """For each op that reads a message, the buffer that holds it."""
        self._instructions = self._make_instructions()

    def run(self, batch: Batch) -> None:
        """Run the whole list, and wait for it."""
        self.issue(batch)
        self._backend.drain()

    def issue(self, batch: Batch) -> None:
        """Give the device the whole list. The workload's Python code has all run when this returns.

        The back end has to be drained before the next time.
        """
        self._release_buffers()
        self._batch = batch
        backend = self._backend
        prelude = backend.aside(DEFAULT_STREAM, lambda: None, lambda task: None)
        backend.begin()
        tasks = self._tasks = backend.tasks
        self._progress.begin_round(self._entries, tasks, prelude, evaluating=not batch.training)
        for entry, (work, waits_for) in zip(self._entries, self._instructions, strict=True):
            after = [tasks[position] for position in waits_for]
            backend.launch(entry.stream, work, after, lazy=entry.op.action in RECEIVES)
        backend.flush()

    def sent_bytes(self) -> int:
        """Return how many bytes this rank sent in the run that has just ended."""
        tasks = zip(self._entries, self._tasks, strict=False)
        return sum(task.bytes for entry, task in tasks if entry.op.action in SENDS)

    def spans(self) -> list[Span]:
        """Return the timeline of the run that has just ended."""
        tasks = zip(self._entries, self._tasks, strict=False)
        return [Span(self._backend.rank, entry.op, entry.stream, *task.span()) for entry, task in tasks]

    def _release_buffers(self) -> None:
        """Make the buffers of the last run free for this one."""
        for channel in self._channels.values():
            channel.flush()
        self._outgrown.clear()
        for key, pool in self._pools.items():
            self._pools[key] = deque(_Loan(loan.buffer, None) for loan in pool)

    def _make_instructions(self) -> list[_Instruction]:
        # A stage's last `B` or `W` completes its gradients, so data parallelism starts its sums from within that op.
        last_backwards = {entry.op.stage: entry.op for entry in self._entries if entry.op.action in ("B", "W")}
        readers_until = defaultdict(list)
        for entry in self._entries:
            if entry.op.action in ("F", "B", "I"):
                readers_until[self._schedule.last_use(entry.op)].append(entry.op)
        instructions = []
        for entry, waits in zip(self._entries, waits_in(self._entries), strict=True):
            work = self._work(entry)
            if entry.op == last_backwards.get(entry.op.stage):
                work = partial(self._last_backward, entry.op.stage, work)
            if entry.op in readers_until:
                work = partial(self._last_use, readers_until[entry.op], work)
            positions = [self._position[op] for op in waits]
            on_other_streams = [position for position in positions if self._entries[position].stream != entry.stream]
            instructions.append(_Instruction(work, on_other_streams))
        return instructions

    def _work(self, entry: Entry) -> Callable[[], None]:
        op = entry.op
        match op.action:
            case "F":
                return partial(self._forward, op, self._reader(op.doing("SEND_F")))
            case "B" | "I":
                return partial(self._backward, op, self._reader(op.doing("SEND_B")))
            case "W":
                return partial(self._stages[op.stage].backward_weights, op.microbatch)
            case "SEND_F" | "SEND_B":
                return partial(self._send, op, self._channels[op.channel])
            case "RECV_F" | "RECV_B":
                return partial(self._receive, entry, self._channels[op.channel], self._schedule.compute_of(op))

    def _reader(self, send: Op) -> Op | None:
        """Return the op that takes a compute op's result: its send, or the neighbour's compute if that is local."""
        if send in self._position:
            return send
        if send.partner.stage in self._stages:
            return self._schedule.compute_of(send.partner)
        return None

    def _forward(self, op: Op, reader: Op | None) -> None:
        source = self._input(op) if op.stage else None
        self._hand_over(self._stages[op.stage].forward(self._batch, op.microbatch, source), reader)

    def _backward(self, op: Op, reader: Op | None) -> None:
        stage = self._stages[op.stage]
        source = None if stage.has_loss else self._input(op)
        self._hand_over(stage.backward(op.microbatch, source, split=op.action == "I"), reader)

    def _input(self, op: Op) -> Buffer:
        """Return the buffer that `op` reads, after gathering the other slices of a partial send."""
        buffer = self._inputs[op]
        group = self._partial_sends
        if group and buffer.to_gather is not None:
            purpose = f"the all-gather for {op}"
            group.run(CollectiveKind.PARTIAL_SEND, purpose, group.communicator.all_gather, buffer.to_gather)
        return buffer

    def _last_backward(self, stage: int, work: Callable[[], None]) -> None:
        with self._batch.last_backward(stage):
            work()

    def _last_use(self, readers: Sequence[Op], work: Callable[[], None]) -> None:
        work()
        for reader in readers:
            if reader in self._inputs:
                self._inputs[reader].release()

    def _hand_over(self, message: Message | None, reader: Op | None) -> None:
        """Pack a compute op's result into a buffer for its reader.

        A send is done with the buffer when it ends. A local stage's graph may read it until that stage's backward.
        """
        if message and reader:
            last_user = self._schedule.last_use(reader) if reader.action in COMPUTE else reader
            buffer = self._borrow(reader, until=last_user)
            buffer.pack(message)
            self._inputs[reader] = buffer

    def _send(self, op: Op, channel: Channel) -> None:
        buffer = self._inputs[op]
        self._backend.tasks[self._position[op]].bytes = buffer.frame.nbytes
        channel.send(buffer)

    def _receive(self, entry: Entry, channel: Channel, reader: Op) -> None:
        if entry.buffer is None:
            buffer = self._borrow(entry.op, until=self._schedule.last_use(reader))
        else:
            buffer = self._named[entry.buffer]
        # The diagnosis needs a size here too, since a buffered send is over while its data is still on the way. The new
        # layout is not known yet, so report that of the last message.
        self._backend.tasks[self._position[entry.op]].bytes = channel.layout.nbytes
        channel.receive(buffer)
        self._inputs[reader] = buffer

    def _borrow(self, op: Op, until: Op) -> Buffer:
        """Lend a buffer from the pool of `op`'s stage and action, until the op `until` is over.

        The pool's oldest buffer is reused if its last user is sure to end before the calling task starts. Otherwise the
        pool gets a new one, so that borrowing never adds a wait to the plan.
        """
        pool = self._pools[op.stage, op.action]
        if pool and self._is_over(pool[0]):
            buffer = pool.popleft().buffer
        else:
            buffer = self._new_buffer(travels=op.action not in COMPUTE)
        pool.append(_Loan(buffer, self._position[until]))
        return buffer

    def _is_over(self, loan: _Loan) -> bool:
        return loan.last_user is None or self._backend.is_behind(loan.last_user)

    def _new_buffer(self, *, travels: bool) -> Buffer:
        group = self._partial_sends
        share = (group.index, group.size) if group and travels else (0, 1)
        return Buffer(self._backend.device, self._outgrown, share)
