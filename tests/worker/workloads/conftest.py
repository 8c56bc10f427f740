import pytest

from stageward.spec.finetuning import Columns
from stageward_worker.workloads.huggingface.text.documents import Reading
from stageward_worker.workloads.huggingface.text.tokens import load_corpus
from tests.support.tiny_models import save_tokenizer


@pytest.fixture
def load(tmp_path):
    """Saves some data as a file, and returns its corpus."""
    usual = save_tokenizer(tmp_path)

    def load(data, suffix=".txt", by_line=True, tokenizer=usual, **columns):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}{suffix}"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return load_corpus([path], Reading("text", by_line, Columns.parse(columns), split="train"), tokenizer)

    return load
