"""What a forward may set on a layer that no search of its attributes finds: hooks, and its parameters' own settings."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from stageward_worker.private_torch import hooks_by_id, remove_hooks_since
from stageward_worker.rank.state.objects.user_code import is_user_module


class SavedHooks:
    """Which hooks a layer had at one moment, and its parameters' attributes and `requires_grad`."""

    def __init__(self, layer: nn.Module) -> None:
        self._first_new_hook = RemovableHandle.next_id
        self._modules = list(layer.modules())
        self._parameters = [(weight, weight.requires_grad, dict(vars(weight))) for weight in layer.parameters()]

    def put_back(self) -> None:
        for module in self._modules:
            remove_hooks_since(module, self._first_new_hook)
        for weight, requires_grad, attributes in self._parameters:
            remove_hooks_since(weight, self._first_new_hook)
            weight.requires_grad_(requires_grad)
            vars(weight).clear()
            vars(weight).update(attributes)


class AddedHooks:
    """Counts the user's hooks that training adds to each layer. They can be taken off again, but not be saved."""

    def __init__(self, layers: Mapping[int, nn.Module]) -> None:
        self._owners = {index: [*layer.modules(), *layer.parameters()] for index, layer in layers.items()}
        self._first_new_hook = RemovableHandle.next_id
        self.committed: dict[int, int] = {}
        """How many each layer with any should have, as of the last commit."""
        self._counted_until = RemovableHandle.next_id
        self._are_restored = False

    def commit(self) -> None:
        if RemovableHandle.next_id != self._counted_until or self.committed:
            counts = {index: len(self._added_to(index)) for index in self._owners}
            self.committed = {index: count for index, count in counts.items() if count}
        self._counted_until = RemovableHandle.next_id
        self._are_restored = False

    def go_back(self) -> None:
        """Remove the newest, which a repeated step would add again."""
        for index in self._owners:
            for key, registry in self._added_to(index)[self.committed.get(index, 0) :]:
                del registry[key]

    def restore(self, counts: Mapping[int, int]) -> None:
        self.committed = {index: count for index, count in counts.items() if index in self._owners}
        self._are_restored = True
        self.go_back()

    def layers_that_lack_some(self) -> list[int]:
        """Return those that have not added theirs again, in the step since they were restored."""
        expected = self.committed if self._are_restored else {}
        return [index for index, count in expected.items() if len(self._added_to(index)) < count]

    def _added_to(self, index: int) -> list[tuple[int, dict[int, Any]]]:
        """Return each hook's key with its registry, the oldest first."""
        registries = [registry for owner in self._owners[index] for registry in hooks_by_id(owner)]
        added = {
            key: registry
            for registry in registries
            for key, hook in registry.items()
            if key >= self._first_new_hook and is_user_module(str(getattr(hook, "__module__", "")))
        }
        return sorted(added.items())
