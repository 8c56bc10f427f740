"""A language model's layers under `torch.compile`, on a rank that has never run them plainly."""

import pytest
import torch

from stageward_worker.workloads.huggingface.model.cut import Cut
from stageward_worker.workloads.huggingface.model.layers import summed_loss
from tests.support.matrices import sampled
from tests.support.tiny_models import tiny_config


def chain(family):
    torch.manual_seed(0)
    cut = Cut(tiny_config(family, num_hidden_layers=1), torch.float32)
    return [
        cut.layer(index, lambda _, like: torch.randn(like.shape) / 4 if like.is_meta else like) for index in range(3)
    ]


def loss(layers, tokens, lengths):
    values = tokens, lengths
    for layer in layers:
        values = layer(*values)
    return summed_loss(values, tokens)[0]


@pytest.mark.parametrize("family", sampled(["mixtral", "gpt2", "llama"], every=3))
def test_rows_that_are_packed_otherwise_give_the_plain_loss_and_compile_nothing_anew(family):
    plain, compiled, graphs, counts = chain(family), chain(family), [], []
    torch.compiler.reset()
    for layer in compiled:
        layer.compile(dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    for lengths in [((3, 5), (8,)), ((4, 4), (2, 5)), ((1, 6), (2, 2, 3))]:
        tokens = torch.randint(32, (2, 8))
        torch.testing.assert_close(loss(compiled, tokens, lengths), loss(plain, tokens, lengths))
        counts.append(len(graphs))
    assert counts[0] == counts[-1] >= len(compiled)
