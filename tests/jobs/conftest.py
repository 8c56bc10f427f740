import json

import pytest

from tests.support.tiny_models import CONVERSATIONS, TEXT, save_tokenizer


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    save_tokenizer(tmp_path / "tokenizer")

    def workload(**args):
        usual = {"text": str(tmp_path / "text.txt"), "tokenizer": str(tmp_path / "tokenizer"), "sequence_length": 16}
        return {"huggingface": str(tmp_path / "model"), "args": usual | args}

    return workload


@pytest.fixture
def chat(tiny, tmp_path):
    """Like `tiny`, with conversations in their own order, and plain SGD."""
    (tmp_path / "chat.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in CONVERSATIONS))
    usual = {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 0, "shuffle": False, "packing": False}
    usual |= {"text": str(tmp_path / "chat.jsonl"), "microbatch_size": 2, "sequence_length": 32}
    return lambda **args: tiny(**usual | args)
