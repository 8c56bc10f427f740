"""Runs one rank's list of a plan: one loop, which knows no schedule by name and no device."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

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
from stageward_worker.rank.pipeline.forecast import Forecast
from stageward_worker.rank.pipeline.stage import Batch, Stage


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
        sharing: MonitoredGroup | None = None,
        forecast: Forecast | None = None,
    ) -> None:
        """With `sharing`, each rank of that group sends one slice of a message, and they gather it on arrival."""
        self._progress, self._sharing, self._forecast = progress, sharing, forecast
        self._entries, self._stages, self._channels, self._backend = entries, stages, channels, backend
        self._position = {entry.op: position for position, entry in enumerate(entries)}
        self._schedule = Schedule([[entry.op for entry in entries if entry.op.action in COMPUTE]])
        self._outgrown: list[torch.Tensor] = []
        """Memory that buffers have grown out of. Queued kernels may use it, so it is kept until the next run."""
        self._named: dict[str, Buffer] = defaultdict(partial(self._new_buffer, travels=True))
        self._pools: dict[object, deque[tuple[Buffer, int]]] = defaultdict(deque)
        """For each stage and action, its buffers in the order in which they were lent.

        With each is the position of the last op that uses it, or -1 if it has not been lent in this run.
        """
        self._inputs: dict[Op, Buffer] = {}
        """For each op that reads a message, the buffer that holds it."""
        self._program = [
            (self._voidable(entry, self._work(entry)), self._on_other_streams(entry, waits))
            for entry, waits in zip(entries, waits_in(entries), strict=True)
        ]
        """For each op, its work and the positions of the ops on other streams that it waits for."""
        # A stage's last `B` or `W` completes its gradients, so data parallelism starts its sums from within that op.
        for stage, position in {e.op.stage: at for at, e in enumerate(entries) if e.op.action in ("B", "W")}.items():
            work, waits = self._program[position]
            self._program[position] = partial(self._last_backward, stage, work), waits

    def run(self, batch: Batch) -> None:
        self.issue(batch)
        self._backend.drain()

    def issue(self, batch: Batch) -> None:
        """Give the device the whole list. The back end has to be drained before the next time."""
        for channel in self._channels.values():
            channel.flush()
        self._outgrown.clear()
        for key, pool in self._pools.items():
            self._pools[key] = deque((buffer, -1) for buffer, _ in pool)
        self._batch, backend = batch, self._backend
        prelude = backend.aside(DEFAULT_STREAM, lambda: None, lambda task: None)
        backend.begin()
        tasks = self._tasks = backend.tasks
        self._progress.begin_round(self._entries, tasks, prelude, evaluating=not batch.training)
        for entry, (work, waits) in zip(self._entries, self._program, strict=True):
            after = [tasks[position] for position in waits]
            backend.launch(entry.stream, work, after, lazy=entry.op.action in RECEIVES)
        backend.flush()

    def sent_bytes(self) -> int:
        """Return how many bytes this rank sent in the run that has just ended."""
        return sum(t.bytes for entry, t in zip(self._entries, self._tasks, strict=False) if entry.op.action in SENDS)

    def spans(self) -> list[Span]:
        """Return the timeline of the run that has just ended."""
        rank = self._backend.rank
        return [
            Span(rank, entry.op, entry.stream, *task.span())
            for entry, task in zip(self._entries, self._tasks, strict=False)
        ]

    def _on_other_streams(self, entry: Entry, waits: Sequence[Op]) -> list[int]:
        positions = (self._position[op] for op in waits)
        return [position for position in positions if self._entries[position].stream != entry.stream]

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

    def _voidable(self, entry: Entry, work: Callable[[], None]) -> Callable[[], None]:
        """Wrap a compute op's work so that a void step (see `forecast`) skips it.

        Transfers and the data group's collectives go on in such a step, because other ranks wait for them.
        """
        forecast, stage = self._forecast, self._stages[entry.op.stage]
        if forecast is None or entry.op.action not in COMPUTE:
            return work

        def unless_void() -> None:
            try:
                if not forecast.void:
                    work()
            except Exception:
                if not forecast.excuses_error():
                    raise
            for index in stage.layers if forecast.void else ():
                self._batch.before_layer(index)

        return unless_void

    def _reader(self, send: Op) -> Op | None:
        """The op that takes a compute op's result: its send, or the neighbour's compute if that is local."""
        if send in self._position:
            return send
        return self._schedule.compute_of(send.partner) if send.partner.stage in self._stages else None

    def _forward(self, op: Op, reader: Op | None) -> None:
        source = self._input(op) if op.stage else None
        self._hand_over(self._stages[op.stage].forward(self._batch, op.microbatch, source), reader)

    def _backward(self, op: Op, reader: Op | None) -> None:
        stage = self._stages[op.stage]
        source = None if stage.has_loss else self._input(op)
        self._hand_over(stage.backward(op.microbatch, source, split=op.action == "I"), reader)

    def _input(self, op: Op) -> Buffer:
        """Return the buffer that `op` reads, after gathering the other slices of a partial send."""
        buffer, peers = self._inputs[op], self._sharing
        if peers and buffer.to_gather is not None:
            peers.run(
                CollectiveKind.PARTIAL_SEND, f"the all-gather for {op}", peers.communicator.all_gather, buffer.to_gather
            )
        return buffer

    def _last_backward(self, stage: int, work: Callable[[], None]) -> None:
        with self._batch.last_backward(stage):
            work()

    def _hand_over(self, message: Message | None, reader: Op | None) -> None:
        """Pack a compute op's result into a buffer for its reader.

        A send is done with the buffer when it ends. A local stage's graph may read it until that stage's backward.
        """
        if message and reader:
            buffer = self._borrow(reader, until=self._schedule.last_use(reader) if reader.action in COMPUTE else reader)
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
        pool = self._pools[op[:2]]
        is_free = pool and (pool[0][1] < 0 or self._backend.is_behind(pool[0][1]))
        buffer = pool.popleft()[0] if is_free else self._new_buffer(travels=op.action not in COMPUTE)
        pool.append((buffer, self._position[until]))
        return buffer

    def _new_buffer(self, *, travels: bool) -> Buffer:
        share = (self._sharing.index, self._sharing.size) if self._sharing and travels else (0, 1)
        return Buffer(self._backend.device, self._outgrown, share)
