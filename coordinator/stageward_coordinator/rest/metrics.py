"""Prometheus metrics, read from the leader's state at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stageward_coordinator.cluster import Cluster
from stageward_coordinator.records import IncidentKind, JobState


class _ClusterCollector(Collector):
    """Reads the metrics from the cluster. A standby has none but `stageward_leader`."""

    def __init__(self, leading: Callable[[], Cluster | None]) -> None:
        self._leading = leading

    def collect(self) -> Iterator[Metric]:
        cluster = self._leading()
        yield GaugeMetricFamily("stageward_leader", "1 if this coordinator leads.", cluster is not None)
        if cluster is None:
            return
        yield GaugeMetricFamily("stageward_store_up", "1 if the last write succeeded.", not cluster.writer.last_error)
        records = [stored.record for stored in cluster.jobs.values()]
        states = Counter(record.state for record in records)
        yield _gauge("jobs", "Jobs on record.", "state", {state: states[state] for state in get_args(JobState)})
        stepping = [record for record in records if not record.ended and record.step_s]
        steps = {record.id: record.step for record in stepping}
        yield _gauge("job_step", "The last finished step.", "job_id", steps)
        step_times_s = {record.id: record.step_s or 0 for record in stepping}
        yield _gauge("job_step_seconds", "The median of the last steps.", "job_id", step_times_s)
        ages = {node.name: node.heartbeat_age_s for node in cluster.nodes}
        yield _gauge("node_heartbeat_age_seconds", "Since the node was last heard.", "node", ages)
        firing = Counter(alert.severity for alert in cluster.alerts.all.values() if alert.state == "firing")
        yield _gauge(
            "alerts_firing", "Open alerts.", "severity", {"warning": firing["warning"], "critical": firing["critical"]}
        )
        incidents = CounterMetricFamily("stageward_incidents", "Since this coordinator began to lead.", labels=["kind"])
        for kind in get_args(IncidentKind):
            incidents.add_metric([kind], cluster.alerts.incident_counts[kind])
        yield incidents


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"stageward_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def make_registry(leading: Callable[[], Cluster | None]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_ClusterCollector(leading))
    ProcessCollector(registry=registry)
    return registry
