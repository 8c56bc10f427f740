import json
import resource
import shutil
from contextlib import contextmanager

import pytest

from stageward.errors import BadInput
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.storage_problems import StorageProblems
from stageward_worker.rank.storage import output, retries
from stageward_worker.rank.storage.output import Output
from stageward_worker.rank.storage.results import ResultFiles
from tests.support.harness import wait_until


def steps_in(folder):
    return [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@contextmanager
def files_limited_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_an_attempt_that_has_been_overtaken_can_write_nothing(tmp_path):
    stale, late, current = (Output(tmp_path, "job", attempt) for attempt in (1, 2, 3))
    stale_results = ResultFiles(stale, StorageProblems())
    stale_results.append({"step": 1})
    ResultFiles(current, StorageProblems()).write()
    stale_results.append({"step": 2})
    assert steps_in(tmp_path) == [1]
    with pytest.raises(NotADirectoryError):
        stale.publish_text("model.safetensors", "stale")
    with pytest.raises(FileExistsError):
        late.claim()


def test_a_line_that_finds_no_room_leaves_no_half_behind_and_is_written_later(tmp_path):
    results = ResultFiles(Output(tmp_path, "job", 1), problems := StorageProblems())
    results.append({"step": 1})
    with files_limited_to(15):
        results.append({"step": 2})
    assert (steps_in(tmp_path), list(problems.current)) == ([1], [pb.StorageProblem.OUTPUT])
    results.append({"step": 3})
    wait_until(lambda: results.try_to_write() or not problems.current)
    assert steps_in(tmp_path) == [1, 2, 3]
    assert [problem.mended for problem in problems.for_report()] == [True]


@pytest.mark.parametrize("tail", [b'{"step": 3, "lo', bytes(40), b"7\n"])
def test_what_a_power_cut_leaves_at_the_end_of_the_metrics_is_dropped(tmp_path, tail):
    ResultFiles(Output(tmp_path, "job", 1), StorageProblems()).append({"step": 1})
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    ResultFiles(Output(tmp_path, "next", 1, goes_on=True), StorageProblems()).append({"step": 2})
    assert steps_in(tmp_path) == [1, 2]


def test_a_folder_is_taken_over_only_when_its_job_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_DYING_S", 0)
    first = Output(tmp_path, "first", 1)
    with first.show_running():
        first.claim()
        (first.staging / "step-00000003").mkdir()
        with pytest.raises(BadInput, match="job first is still running"):
            Output(tmp_path, "second", 1, goes_on=True).claim()
        assert first.staging.is_dir()
    Output(tmp_path, "second", 1, goes_on=True).claim()
    assert list(tmp_path.rglob("step-*")) == []


def test_an_earlier_jobs_metrics_are_known_as_such_until_they_have_been_rewritten(tmp_path):
    ResultFiles(Output(tmp_path, "first", 1), StorageProblems()).append({"step": 1})
    Output(tmp_path, "second", 1, goes_on=True).claim()
    after_a_fault = Output(tmp_path, "second", 2, goes_on=True)
    assert after_a_fault.has_anothers_metrics
    ResultFiles(after_a_fault, StorageProblems()).write()
    assert not after_a_fault.has_anothers_metrics


def test_a_read_error_that_passes_is_outlasted(tmp_path, monkeypatch):
    (tmp_path / "away").write_text("back")
    monkeypatch.setattr(retries.time, "sleep", lambda _: shutil.copy(tmp_path / "away", tmp_path / "file"))
    assert retries.read_patiently((tmp_path / "file").read_text) == "back"
    with pytest.raises(FileNotFoundError):
        retries.read_patiently((tmp_path / "never").read_text)


def test_a_node_that_does_not_see_rank_0s_output_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_SHARING_DELAY_S", 0)
    output.Output(tmp_path / "here", "job", 1).claim()
    output.Output(tmp_path / "here", "job", 1).check_shared()
    with pytest.raises(BadInput, match="shared storage"):
        output.Output(tmp_path / "there", "job", 1).check_shared()
