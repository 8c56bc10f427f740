"""A stage's backward for one micro-batch: whole, or as input gradients now and weight gradients later.

The split puts off exactly those weight gradients that autograd can compute apart from everything else: of a
matrix product or convolution whose weight reaches it by a private path. All others (norms, shared weights,
custom functions, recomputed regions) come with the input gradients. So nothing is computed twice, and any
layer gets the gradients of plain autograd.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

from stageward_worker.private_torch import SEPARABLE_NODES, function_of, has_unpack_hook, split_backward

Gradients = Sequence[torch.Tensor | None] | None
"""One for each output, where None stands for an output that nothing used. None in all, for a loss."""


class Backward:
    """The backward from one micro-batch's outputs. Call either `whole`, or `inputs` and later `weights`."""

    def __init__(self, outputs: Sequence[torch.Tensor]) -> None:
        self.outputs = outputs
        self._deferred: list[_Deferred] = []

    def whole(self, gradients: Gradients) -> None:
        outputs, given = self._with_gradients(gradients)
        if outputs:
            torch.autograd.backward(outputs, given)

    def inputs(self, gradients: Gradients) -> None:
        """Compute every gradient but those of the weights that can be put off.

        Autograd is asked for all other leaves, and for the gradient that reaches each deferred node. Such a node then
        computes only its input's gradient. The graph is retained, so that `weights` can run the node again.
        """
        outputs, given = self._with_gradients(gradients)
        uses = _count_uses(outputs)
        self._deferred = _deferrable(uses)
        if not self._deferred:
            self.whole(gradients)
            return
        put_off = {id(weight) for deferred in self._deferred for weight in deferred.weights}
        leaves = [leaf for leaf in map(_leaf, uses) if leaf is not None and id(leaf) not in put_off]
        wanted: Any = [*leaves, *(deferred.edge for deferred in self._deferred)]
        torch.autograd.backward(outputs, given, retain_graph=True, inputs=wanted)

    def weights(self) -> None:
        """Compute the weight gradients that `inputs` put off."""
        while self._deferred:
            self._deferred.pop().run()

    def _with_gradients(self, gradients: Gradients) -> tuple[list[torch.Tensor], list[Any]]:
        """Return the outputs that have a gradient, and those gradients."""
        if gradients is None:
            return list(self.outputs), [None] * len(self.outputs)
        pairs = [pair for pair in zip(self.outputs, gradients, strict=True) if pair[1] is not None]
        return [output for output, _ in pairs], [gradient for _, gradient in pairs]


class _Deferred:
    """Keeps the gradient that reaches a node, to run the node again for its weights alone."""

    def __init__(self, node: Node, weights: list[torch.Tensor]) -> None:
        self.edge = GradientEdge(node, 0)
        self.weights = weights
        kept: list[Any] = []
        self._kept = kept

        # Hooks on the node's output tensor fire in both runs, and would change the gradient twice. So the second run is
        # given the gradient that was kept in the first.
        def keep(gradients: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            if not kept:
                kept.append(gradients[0])
            return (kept[0],)

        node.register_prehook(keep)

    def run(self) -> None:
        if self._kept and self._kept[0] is not None:
            torch.autograd.backward([self.edge], self._kept, inputs=self.weights)


def _deferrable(uses: Counter[Node]) -> list[_Deferred]:
    """Return the nodes of a graph whose weight gradients can be put off."""
    if not split_backward.holds:
        return []
    # A reentrant checkpoint runs a backward of its own, which autograd forbids in a partial one.
    if any(node.name() == "CheckpointFunctionBackward" for node in uses):
        return []
    weights_of = {node: _private_weights(node, uses) for node in uses}
    return [_Deferred(node, weights) for node, weights in weights_of.items() if weights]


def _count_uses(outputs: Sequence[torch.Tensor]) -> Counter[Node]:
    """Count, for each node of the graph, the edges that lead to it."""
    uses = Counter(torch.autograd.graph.get_gradient_edge(output).node for output in outputs)
    pending = list(uses)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is None:
                continue
            if node not in uses:
                pending.append(node)
            uses[node] += 1
    return uses


def _private_weights(node: Node, uses: Counter[Node]) -> list[torch.Tensor]:
    """Return the parameters whose gradients come from this node alone, if it can compute them separately.

    Such a parameter lies at the end of an unbranched chain, such as a transpose or a cast, that nothing else uses. A
    node whose saved tensor has an unpack hook, as in a recomputed region, is left out, since a second run would unpack
    it again.
    """
    if not _is_separable(node) or has_unpack_hook(node):
        return []
    weights: list[torch.Tensor] = []
    for step, _ in node.next_functions:
        while step is not None and uses[step] == 1 and not _is_separable(step):
            leaf = _leaf(step)
            if isinstance(leaf, torch.nn.Parameter):
                weights.append(leaf)
            onward = [following for following, _ in step.next_functions if following is not None]
            step = onward[0] if len(onward) == 1 else None
    return weights


def _is_separable(node: Node) -> bool:
    """Whether the node computes each of its gradients apart from the others. An `autograd.Function` can say so."""
    return node.name() in SEPARABLE_NODES or getattr(function_of(node), "computes_gradients_separately", False)


def _leaf(node: Node) -> torch.Tensor | None:
    """Return the tensor whose gradient the node accumulates, or None for any other kind of node."""
    return node.variable if node.name() == "torch::autograd::AccumulateGrad" else None  # type: ignore[attr-defined]
