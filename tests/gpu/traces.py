"""Naming the workloads of these tests, and reading what the profiled ones have recorded."""

import json

from tests.support.harness import ROOT


def workload(name, **args):
    return {"python": f"{ROOT}/tests/gpu/workloads.py:{name}", "args": args}


def profiled(folder, name="Profiled", **args):
    return workload(name, folder=str(folder), **args)


def calls(folder, rank):
    """The events of a rank's recorded step, in the order of the host's calls."""
    events = json.loads((folder / f"profile-{rank}.json").read_text())["traceEvents"]
    return sorted((e for e in events if "correlation" in e.get("args", ())), key=lambda e: e["args"]["correlation"])


def host_notes(folder, rank):
    return json.loads((folder / f"host-{rank}.json").read_text())


def kernels(folder, rank):
    """The stream of the layers' kernels, and each NCCL kernel's name and stream, in the order of their launch."""
    launched = [event for event in calls(folder, rank) if event["cat"] == "kernel"]
    (compute,) = {event["args"]["stream"] for event in launched if "tanh" in event["name"].lower()}
    return compute, [(event["name"], event["args"]["stream"]) for event in launched if "nccl" in event["name"].lower()]


def communicators(folder, rank):
    """The size, rank, `blocking`, `min_ctas` and `max_ctas` of each communicator. Only the simulated GPU lists them."""
    return json.loads((folder / f"profile-{rank}.json").read_text())["communicators"]
