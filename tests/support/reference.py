"""Training in one process with plain autograd, sharing no code with Stageward."""

import torch

from tests.support import models


def train_in_one_process(workload, steps=5, microbatches=4, clip=None, module=models):
    """Returns the final state by Stageward's names, and each step's loss and gradient norm."""
    source = getattr(module, workload["python"].rpartition(":")[2])(**workload["args"])
    chain = torch.nn.ModuleList(source.layer(index) for index in range(source.num_layers))
    for first, *others in getattr(source, "tied", ()):
        for name in others:
            owner, _, leaf = name.rpartition(".")
            setattr(chain.get_submodule(owner), leaf, chain.get_parameter(first))
    parameters = {name: parameter for name, parameter in chain.named_parameters() if parameter.requires_grad}
    optimizer = source.optimizer(parameters)
    scheduler = source.scheduler(optimizer) if hasattr(source, "scheduler") else None
    history = []
    for step in range(1, steps + 1):
        total = count = 0
        for index in range(microbatches):
            value, target = source.microbatch(step, index)
            for layer in chain:
                value = layer(*value) if isinstance(value, tuple) else layer(value)
            loss, terms = source.loss(value, target)
            total, count = total + loss, count + terms
        if count:
            (total / count).backward()
            norm = torch.nn.utils.get_total_norm([p.grad.to_dense() for p in parameters.values() if p.grad is not None])
            if clip:
                torch.nn.utils.clip_grad_norm_(parameters.values(), clip)
            optimizer.step()
            optimizer.zero_grad()
        history.append(((total / count).item(), norm.item()) if count else (None, 0))
        if scheduler:
            scheduler.step()
    return chain.state_dict(), history
