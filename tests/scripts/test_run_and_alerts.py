"""What a script's job needs of the parts that all jobs share."""

import json

import pytest

from tests.support.processes import stageward
from tests.support.scripts import CASES, run_script, script_job

SLOW_TWICE = """
import time, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(12 * dist.get_rank())
dist.barrier()
time.sleep(12 * dist.get_rank())
dist.barrier()
"""


@pytest.mark.full
@pytest.mark.processes
def test_run_lets_a_save_finish_when_the_job_fails(tmp_path):
    job = script_job(CASES, "fails_while_torch_writes", env={"SAVED": str(tmp_path / "saved")})
    (tmp_path / "job.json").write_text(json.dumps(job))
    assert (stageward("run", tmp_path / "job.json").returncode, (tmp_path / "saved").exists()) == (1, True)


@pytest.mark.full
def test_a_second_slow_piece_of_work_in_one_step_gets_an_alert_of_its_own(jobs, tmp_path):
    (script := tmp_path / "train.py").write_text(SLOW_TWICE)
    result = run_script(jobs, script)
    assert [alert["rank"] for alert in jobs.client.alerts(job=result.record["id"])] == [1, 1]
