"""The comparison of a cut model with the whole notices what only training shows."""

import pytest
import torch
from transformers import LlamaForCausalLM, LlamaModel

from stageward_worker.workloads.huggingface.model.comparison import Comparison
from stageward_worker.workloads.huggingface.model.cut import Cut
from tests.support.tiny_models import FAMILIES, MIXTURES, tiny_config


def differences(config):
    comparison = Comparison(Cut(config, torch.float32))
    return [comparison.difference(training=training) for training in (True, False)]


@pytest.mark.parametrize("family", FAMILIES + MIXTURES)
def test_the_supported_families_agree_even_with_dropout(family):
    config = tiny_config(family)
    config.update({key: 0.3 for key in config.to_dict() if "drop" in key})
    assert differences(config) == [None, None]


@pytest.mark.parametrize(
    ("change", "symptom"),
    [
        (lambda hidden: torch.nn.functional.dropout(hidden, 0.1), "in training, its parts in turn give logits"),
        (lambda hidden: 0.1 * hidden + 0.9 * hidden.detach(), "a gradient that is"),
    ],
    ids=["dropout", "a scaled gradient"],
)
def test_what_the_base_model_does_after_its_blocks_in_training_alone(monkeypatch, change, symptom):
    def forward(self, *args, **options):
        output = usual(self, *args, **options)
        if self.training:
            output.last_hidden_state = change(output.last_hidden_state)
        return output

    usual = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", forward)
    in_training, in_evaluation = differences(tiny_config("llama"))
    assert symptom in in_training
    assert in_evaluation is None


def test_a_loss_of_the_models_own(monkeypatch):
    usual = LlamaForCausalLM.loss_function.fget
    monkeypatch.setattr(LlamaForCausalLM, "loss_function", property(lambda self: lambda **kw: 2 * usual(self)(**kw)))
    assert "its own loss" in differences(tiny_config("llama"))[0]
