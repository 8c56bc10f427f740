"""Prometheus metrics, read from the leader's state at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stageward_coordinator.cluster import Cluster
from stageward_coordinator.records import IncidentKind, JobState
from stageward_coordinator.watchdog.nodes.registry import Nodes

_Gauge = tuple[str, str, Callable[[Any], float]]
"""A name, its help, and how to read its value from a GPU's or a link's report."""
_GPU_GAUGES: tuple[_Gauge, ...] = (
    ("fault", "1 while the GPU cannot work.", lambda gpu: bool(gpu.fault)),
    ("throttled", "1 while heat or the power supply holds its clocks down.", lambda gpu: bool(gpu.throttled_by)),
    ("corrected_errors", "ECC errors since its driver was loaded.", lambda gpu: gpu.corrected_errors),
    ("uncorrected_errors", "ECC errors since its driver was loaded.", lambda gpu: gpu.uncorrected_errors),
    ("remapped_rows", "Rows of its memory that have been replaced.", lambda gpu: gpu.remapped_rows),
)
_LINK_GAUGES: tuple[_Gauge, ...] = (
    ("up", "1 while the port, or all of a GPU's NVLinks, are up.", lambda link: link.up),
    ("errors", "Since the node's agent started.", lambda link: link.errors),
)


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
        ages = {node.name: node.heartbeat_age_s for node in cluster.nodes if not node.is_drained}
        yield _gauge("node_heartbeat_age_seconds", "Since the node was last heard, unless drained.", "node", ages)
        yield from _health_metrics(cluster.nodes)
        firing = Counter(alert.severity for alert in cluster.alerts.all.values() if alert.state == "firing")
        yield _gauge(
            "alerts_firing", "Open alerts.", "severity", {"warning": firing["warning"], "critical": firing["critical"]}
        )
        incidents = CounterMetricFamily("stageward_incidents", "Since this coordinator began to lead.", labels=["kind"])
        for kind in get_args(IncidentKind):
            incidents.add_metric([kind], cluster.alerts.incident_counts[kind])
        yield incidents


def _health_metrics(nodes: Nodes) -> Iterator[Metric]:
    quarantined = {node.name: node.record.quarantine is not None for node in nodes}
    yield _gauge("node_quarantined", "1 while the node is in quarantine.", "node", quarantined)
    gpus = {(node.name, str(gpu.number)): gpu for node in nodes for gpu in node.heartbeat.health.gpus}
    links = {(node.name, link.name): link for node in nodes for link in node.heartbeat.health.links}
    for label, parts, gauges in (("gpu", gpus, _GPU_GAUGES), ("link", links, _LINK_GAUGES)):
        for name, text, read in gauges:
            family = GaugeMetricFamily(f"stageward_{label}_{name}", text, labels=["node", label])
            for labels, part in parts.items():
                family.add_metric(labels, read(part))
            if parts:
                yield family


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
