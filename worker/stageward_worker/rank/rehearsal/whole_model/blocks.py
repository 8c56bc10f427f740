"""Decides which of a model's modules are divided among layers, and which are parts. Their names do not count.

A *stack* is a container in which modules of one class, that have modules of their own, feed each other. Experts side
by side are none. The model is divided down to the members of its innermost stacks. Elsewhere it is divided at
containers, and at a module that has most of its weights.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import or_

from torch import nn

from stageward_worker.rank.rehearsal.whole_model.recording import ModuleCall, Recording
from stageward_worker.workloads.whole.outline import is_within, parent_of
from stageward_worker.workloads.whole.tensors import ModelTensors

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def lineage(name: str) -> Iterator[str]:
    """Yield a name, and those of the modules that it is in, down to the model's own children."""
    while name:
        yield name
        name = parent_of(name)


class Blocks:
    """What is known of a model's modules, from their sizes and from recordings of its forward."""

    def __init__(
        self,
        model: nn.Module,
        tensors: ModelTensors,
        bits: Mapping[str, int],
        recordings: Sequence[Recording],
        *,
        opens_all: bool,
    ) -> None:
        """The first two recordings decide what is divided. With `opens_all`, only torch's own modules are parts."""
        self.modules = dict(model.named_modules())
        self._tensors = tensors
        self.tensors_in: dict[str, set[str]] = {name: set() for name in self.modules}
        """The parameters and buffers within each module."""
        for name, module in self.modules.items():
            named = [*module.named_parameters(name, remove_duplicate=False), *module.named_buffers(name)]
            self.tensors_in[name] = {tensors.first_name[alias] for alias, _ in named}
        self._bits = bits
        self._total_size = self._size("")
        self._first_sources: dict[str, int] = {}
        """For each module, the sources of the first call of it or of a module in it."""
        for call in chain.from_iterable(recording.calls for recording in recordings[:2]):
            for name in lineage(call.name):
                self._first_sources.setdefault(name, call.sources)
        self.stacks = set(filter(self._is_stack, self.modules))
        self._with_stack = {name for stack in self.stacks for name in lineage(stack)}
        self._divided = {"", *filter(self._is_to_be_divided, self.modules)}

        self._opened = set(self._divided)
        for recording in recordings:
            self._opened |= {call.name for call in recording.calls if not call.is_opaque}
        if opens_all:
            self._opened |= {name for name, module in self.modules.items() if not _is_torchs_leaf(module)}

    def is_divided(self, call: ModuleCall) -> bool:
        """Whether the modules that this calls may be in different layers."""
        return call.name in self._divided and (call.caller is None or self.is_divided(call.caller))

    def is_outer(self, call: ModuleCall) -> bool:
        """Whether a call's own code is outer code."""
        return call.name in self._opened and (call.caller is None or self.is_outer(call.caller))

    def is_part(self, call: ModuleCall) -> bool:
        return call.caller is not None and self.is_outer(call.caller) and not self.is_outer(call)

    def parameters_in(self, name: str) -> list[str]:
        """Return those of a module, or the parameter of this name."""
        return list(filter(self._tensors.is_parameter, self.tensors_in.get(name, [name])))

    def bits_of(self, name: str) -> int:
        return sum(self._bits[parameter] for parameter in self.parameters_in(name))

    def has_matrix(self, name: str) -> bool:
        return any(self._tensors.originals[parameter].ndim > 1 for parameter in self.parameters_in(name))

    def is_composite(self, name: str) -> bool:
        """Whether it is a module that has modules with parameters."""
        return name in self.modules and any(map(self.parameters_in, self.children(name)))

    def children(self, name: str) -> list[str]:
        """Return a module's children, but for those that the model has had under another name before."""
        names = [f"{name}.{key}".removeprefix(".") for key, _ in self.modules[name].named_children()]
        return [child for child in names if child in self.modules]

    def _is_stack(self, name: str) -> bool:
        if not isinstance(self.modules[name], CONTAINERS):
            return False
        by_class: dict[type, list[str]] = {}
        for child in filter(self.is_composite, self.children(name)):
            by_class.setdefault(type(self.modules[child]), []).append(child)
        return any(map(self._feed_each_other, by_class.values()))

    def _feed_each_other(self, names: Iterable[str]) -> bool:
        bits = {name: self.bits_of(name) for name in names if name in self._first_sources}
        all_bits = reduce(or_, bits.values(), 0)
        return any(self._first_sources[name] & all_bits & ~own_bits for name, own_bits in bits.items())

    def _is_to_be_divided(self, name: str) -> bool:
        if name in self._with_stack:
            return True
        if not self.is_composite(name) or self._is_in_member(name):
            return False
        if not (isinstance(self.modules[name], CONTAINERS) or self._size(name) > self._total_size / 2):
            return False
        with_matrix = list(filter(self.has_matrix, self.children(name)))
        is_only_a_wrapper = len(with_matrix) == 1 and self.is_composite(with_matrix[0])
        return is_only_a_wrapper or self._feed_each_other(with_matrix)

    def _is_in_member(self, name: str) -> bool:
        """Whether it is, or lies in, a member of a stack that is not divided further."""
        return any(parent_of(outer) in self.stacks and outer not in self._with_stack for outer in lineage(name))

    def _size(self, name: str) -> int:
        return sum(self._tensors.originals[parameter].numel() for parameter in self.parameters_in(name))

    def unused_modules(self, used: set[str], within: str = "") -> Iterator[str]:
        """Yield the outermost modules that have none of the `used` names in them, looking through containers."""
        for child in self.children(within):
            is_used = any(is_within(name, child) for name in used)
            if not (is_used or isinstance(self.modules[child], nn.ModuleList | nn.ModuleDict)):
                yield child
            elif child not in used or child in self._opened:
                yield from self.unused_modules(used, child)


def _is_torchs_leaf(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.") and not isinstance(module, CONTAINERS)
