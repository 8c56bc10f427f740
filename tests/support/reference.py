"""Training in one process with plain autograd, sharing no code with Stageward."""

import torch

from tests.support import models


def train_in_one_process(workload, steps=5, microbatches=4, clip=None, module=models, eval_every=None, in_turn=False):
    """Returns the final state by Stageward's names, and each step's loss and gradient norm.

    With `in_turn`, each forward is followed by its backward, for which all micro-batches must have as many terms.
    """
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
            inputs, target = source.microbatch(step, index)
            loss, terms = source.loss(_forward(chain, inputs), target)
            total, count = total + loss, count + terms
            if in_turn:
                (loss / (terms * microbatches)).backward()
        if count:
            if not in_turn:
                (total / count).backward()
            norm = torch.nn.utils.get_total_norm([p.grad.to_dense() for p in parameters.values() if p.grad is not None])
            if clip:
                torch.nn.utils.clip_grad_norm_(parameters.values(), clip)
            optimizer.step()
            optimizer.zero_grad()
        history.append(((total / count).item(), norm.item()) if count else (None, 0))
        if scheduler:
            scheduler.step()
        if eval_every and (step % eval_every == 0 or step == steps):
            with torch.no_grad():
                inputs, target = source.eval_microbatch(0)
                source.loss(_forward(chain.eval(), inputs), target)
            chain.train()
    return chain.state_dict(), history


def _forward(chain, value):
    for layer in chain:
        value = layer(*value) if isinstance(value, tuple) else layer(value)
    return value


def train_whole_model(source, steps=5, microbatches=4, eval_every=None):
    """Returns the model of a workload that has `model()`, after a plain loop, and each evaluation's loss."""
    model = source.model()
    optimizer = source.optimizer(dict(model.named_parameters()))
    evaluations = []

    def loss_of(inputs, target):
        if isinstance(inputs, dict):
            return source.loss(model(**inputs), target)
        return source.loss(model(*inputs) if isinstance(inputs, tuple) else model(inputs), target)

    for step in range(1, steps + 1):
        totals, counts = zip(*(loss_of(*source.microbatch(step, index)) for index in range(microbatches)), strict=True)
        (sum(totals) / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if eval_every and (step % eval_every == 0 or step == steps):
            model.eval()
            with torch.no_grad():
                total, count = loss_of(*source.eval_microbatch(0))
            model.train()
            evaluations.append(float(total / count))
    return model, evaluations
