import pytest

from tests.support.tiny_models import TEXT, save_tokenizer


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    save_tokenizer(tmp_path / "tokenizer")

    def workload(**args):
        usual = {"text": str(tmp_path / "text.txt"), "tokenizer": str(tmp_path / "tokenizer"), "sequence_length": 16}
        return {"huggingface": str(tmp_path / "model"), "args": usual | args}

    return workload
