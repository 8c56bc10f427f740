"""Running the plain scripts of `tests/scripts` as jobs, and finding the lines that incidents should name."""

from tests.support.harness import ROOT

CASES = ROOT / "tests/scripts/cases.py"
HEALTHY = ROOT / "tests/scripts/healthy.py"


def script_job(*command, ranks=2, nodes=1, restarts=0, env=(), watch_only=False, device="auto", **timeouts):
    return {
        "device": device,
        "script": {
            "command": list(map(str, command)),
            "nodes": nodes,
            "ranks_per_node": ranks,
            "watch_only": watch_only,
        },
        "max_recoveries": restarts,
        "timeouts": timeouts,
        "env": {"GLOO_SOCKET_IFNAME": "lo", **dict(env)},
    }


def run_script(jobs, *command, **options):
    device = "cuda" if dict(options.get("env", ())).get("BACKEND") == "nccl" else "auto"
    return jobs.finish(jobs.client.submit(script_job(*command, device=device, **options))["id"], timeout_s=200)


def marked(mark, file=CASES):
    """The file and the number of the line that ends in this mark."""
    (number,) = [n for n, line in enumerate(file.read_text().splitlines(), 1) if line.endswith(f"# HERE {mark}")]
    return str(file), number


def assert_named(incident, rank, mark, file=CASES):
    path, line = marked(mark, file)
    assert [(each["file"], each["line"]) for each in incident["places"] if rank in each["ranks"]] == [(path, line)]
    assert f"{file.name}:{line}" in incident["finding"]
    assert f'"{path}", line {line}' in incident["stack"]


HANGS = {
    "ring_of_sends": (3, "deadlock", None, 0, "ring"),
    "different_sizes": (3, "collective_mismatch", 2, 2, "sizes"),
    "different_collectives": (3, "collective_mismatch", 1, 1, "broadcast"),
    "across_groups": (2, "deadlock", None, 1, "groups"),
    "ddp_against_another_group": (2, "deadlock", None, 0, "backward"),
    "fewer_batches": (2, "rank_left", 1, 0, "backward"),
    "never_arrives": (2, "stuck_compute", 1, 1, "sleep"),
    "pipeline_of_unequal_schedules": (2, "deadlock", None, 0, "schedule"),
    "fsdp_with_a_skipped_layer": (3, "collective_mismatch", 1, 0, "fsdp"),
    "dtensor_gathered_on_one_rank": (2, "deadlock", None, 0, "dtensor"),
}
"""For cases that any back end can run: the ranks, the incident, the culprit, and a rank with its line's mark."""


def assert_diagnosed(jobs, case, expected, env=()):
    ranks, kind, culprit, rank, mark = expected
    limits = {"stuck_compute": {"compute_s": 3}, "rank_frozen": {"frozen_s": 1.5}}.get(kind, {})
    result = run_script(jobs, CASES, case, ranks=ranks, env=env, **limits)
    assert result.culprits == [(kind, culprit, "fail")], result.record["reason"]
    assert_named(result.incidents[0], rank, mark)
    assert ("stageward verify" in result.incidents[0]["finding"]) == case.startswith("pipeline")
    return result
