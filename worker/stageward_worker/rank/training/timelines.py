"""Shows where a step's time went: now and then on the dashboard, and in a trace file for the steps that a job names."""

import json
import time

from stageward.plans.ops import parse_op
from stageward.plans.trace import Span, perfetto_trace
from stageward_proto import control_pb2 as pb
from stageward_proto.transport import MAX_TIMELINE_OPS, MAX_TIMELINE_RANKS
from stageward_worker.rank.monitoring.step_times import StepTimes
from stageward_worker.rank.training.context import AttemptContext

_FIRST_STEP = 3
_EVERY_S = 10


class Timelines:
    """Publishes the spans of ops and collectives. Times count from the commit, which all ranks leave together."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._topology = attempt.job.topology
        self._first_step = min(_FIRST_STEP, attempt.model.context.workload.steps)
        self._due_at = 0.0

    def is_due(self, step: int) -> bool:
        """Whether this rank would send the dashboard this step's timeline. It is sent only if all would."""
        return step >= self._first_step and time.monotonic() > self._due_at

    def record(self, commit: pb.Commit, times: StepTimes, agreed_at: float) -> None:
        if commit.timeline:
            self._send_to_dashboard(commit.step, times.spans(), agreed_at)
        if commit.step in self._attempt.job.trace.steps:
            self._write_trace(commit.step, times.spans(), agreed_at)

    def _send_to_dashboard(self, step: int, spans: list[Span], agreed_at: float) -> None:
        self._due_at = time.monotonic() + _EVERY_S
        topology = self._topology
        pipeline_rank, replica = divmod(self._attempt.hosts.rank, topology.replicas)
        shown_replicas = max(1, MAX_TIMELINE_RANKS // topology.pipeline_ranks)  # Whole pipelines tell the most.
        if replica >= shown_replicas or pipeline_rank >= MAX_TIMELINE_RANKS:
            return
        most_spans = MAX_TIMELINE_OPS // min(topology.size, MAX_TIMELINE_RANKS)
        rows = [
            (pipeline_rank, str(op), stream, round(start - agreed_at, 6), round(end - agreed_at, 6))
            for _, op, stream, start, end in spans[:most_spans]
        ]
        self._attempt.reporter.timeline_json = json.dumps([step, rows])

    def _write_trace(self, step: int, spans: list[Span], agreed_at: float) -> None:
        """Gather all ranks' spans, which rank 0 writes to one file."""
        rows = [(rank, str(op), stream, start - agreed_at, end - agreed_at) for rank, op, stream, start, end in spans]
        rows_by_rank = self._attempt.hosts.gather_json("gathering the trace", rows)
        results = self._attempt.rank_state.results
        if not results:
            return
        all_spans = []
        for rank_rows in rows_by_rank:
            all_spans += [Span(rank, parse_op(op) or op, *rest) for rank, op, *rest in rank_rows]
        trace = perfetto_trace(all_spans, 1e6, self._topology.replicas)
        results.add(f"trace-step-{step}.json", json.dumps(trace))
