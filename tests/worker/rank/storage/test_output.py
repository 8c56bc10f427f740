import pytest

from stageward.errors import BadInput
from stageward_worker.rank.storage import output
from stageward_worker.rank.storage.output import Metrics, Output


def test_an_attempt_that_has_been_overtaken_can_write_nothing(tmp_path):
    stale, late, current = (Output(tmp_path, "job", attempt) for attempt in (1, 2, 3))
    stale.claim()
    stale_metrics = Metrics(stale)
    stale_metrics.append({"step": 1})
    current.claim()
    assert Metrics(current).last_step == 1
    stale_metrics.append({"step": 2})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'
    with pytest.raises(NotADirectoryError):
        stale.publish_text("model.safetensors", "stale")
    with pytest.raises(FileExistsError):
        late.claim()


def test_a_node_that_does_not_see_rank_0s_output_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_SHARING_DELAY_S", 0)
    output.Output(tmp_path / "here", "job", 1).claim()
    output.Output(tmp_path / "here", "job", 1).check_shared()
    with pytest.raises(BadInput, match="shared storage"):
        output.Output(tmp_path / "there", "job", 1).check_shared()
