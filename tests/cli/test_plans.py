import json
import shutil

import pytest

from tests.support.harness import PLANS, ROOT
from tests.support.processes import stageward

pytestmark = pytest.mark.processes

COSTS = ROOT / "benchmarks/costs/16-blocks-heavy-head.4-ranks.16-microbatches.json"


def test_verify_prints_a_line_for_each_file_and_fails_if_any_is_not_safe():
    paths = sorted(PLANS.glob("*.json"))
    result = stageward("verify", "--json", *paths)
    assert [json.loads(line)["verdict"] for line in result.stdout.splitlines()] == [p.name.split("-")[0] for p in paths]
    assert (result.returncode, stageward("verify", *PLANS.glob("safe-*")).returncode) == (1, 0)


def test_a_malformed_op_is_invalid_but_a_file_that_is_no_plan_is_bad_input(tmp_path):
    (tmp_path / "op.json").write_text('{"version": 1, "ranks": [[{"op": "0F0junk"}]]}')
    (tmp_path / "text.json").write_text("{")
    malformed, text = (stageward("verify", "--json", tmp_path / name) for name in ("op.json", "text.json"))
    assert (malformed.returncode, json.loads(malformed.stdout)["ops"]) == (1, ["0F0junk"])
    assert (text.returncode, "not valid JSON" in text.stderr, "Traceback" in text.stderr) == (2, True, False)


def test_repair_writes_a_safe_plan_beside_the_original(tmp_path):
    original = PLANS / "deadlock-interleaved-moved-to-default.json"
    path = shutil.copy(original, tmp_path / "plan.json")
    assert stageward("verify", "--repair", path).returncode == 0
    assert stageward("verify", tmp_path / "plan.repaired.json").returncode == 0
    assert path.read_text() == original.read_text()


def test_plan_draws_the_schedule_and_writes_a_plan_and_a_trace(tmp_path):
    words = ["plan", "--ranks", 4, "--microbatches", 8, "--schedule", "1F1B"]
    shown = stageward(*words, "--trace", tmp_path / "trace.json").stdout
    assert "Step time 33, idle share 0.2727" in shown
    assert shown.splitlines()[4].startswith("rank 3 ......")
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) > 4 * 8 * 2
    (tmp_path / "plan.json").write_text(stageward(*words, "--json").stdout)
    assert stageward("verify", tmp_path / "plan.json").returncode == 0


def test_a_comparison_writes_the_trace_too(tmp_path):
    words = ["plan", "--ranks", 2, "--microbatches", 2, "--schedule", "gpipe", "--trace"]
    assert "zbv" in stageward(*words, tmp_path / "compared.json", "--compare").stdout
    stageward(*words, tmp_path / "alone.json")
    assert (tmp_path / "compared.json").read_text() == (tmp_path / "alone.json").read_text()


def test_auto_comes_first_in_the_comparison():
    rows = json.loads(
        stageward("plan", "--ranks", 4, "--microbatches", 8, "--costs", COSTS, "--compare", "--json").stdout
    )
    assert min(rows, key=lambda row: row["step_time"])["schedule"] == "auto"
    assert [row["note"] for row in rows[:2]] == ["", "over the memory limit"]


def test_a_csv_schedule_needs_no_counts(tmp_path):
    (tmp_path / "s.csv").write_text("0F0,0B0\n1F0,1B0\n")
    plan = json.loads(stageward("plan", "--schedule", tmp_path / "s.csv", "--streams", "default", "--json").stdout)
    assert plan["ranks"][0] == [{"op": "0F0"}, {"op": "0SEND_F0"}, {"op": "0RECV_B0", "buffer": "b0"}, {"op": "0B0"}]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--ranks 2", "Give --ranks and --microbatches"),
        ("--ranks 2 --microbatches 2 --schedule zvb", "Did you mean 'zbv'"),
        ("--ranks 4000 --microbatches 4000", "limit is 1,000,000"),
    ],
)
def test_bad_input_exits_with_2(words, cause):
    result = stageward("plan", *words.split())
    assert (result.returncode, cause in result.stderr, result.stdout) == (2, True, "")
