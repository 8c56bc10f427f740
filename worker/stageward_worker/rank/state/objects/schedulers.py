"""The state of a learning-rate scheduler, for one that cannot be brought to a step by stepping it.

That is one which reads something that training changes, such as the last loss.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stageward_worker.rank.state.objects.optimizers import optimizer_roots
from stageward_worker.rank.state.objects.packing import UnknownObject
from stageward_worker.rank.state.objects.saved import SearchLimits, ids_of
from stageward_worker.rank.state.objects.trackers import MayLose, Tracker
from stageward_worker.workloads.optimizers import SeveralSchedulers, members_of

_LIMITS = SearchLimits(copied_bytes=64 << 10)


class SchedulerState:
    """Reads and writes it in a form that does not depend on the layout."""

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: object,
        parameters: Mapping[str, nn.Parameter],
        device: torch.device,
        *,
        skip: Iterable[object],
        may_lose: MayLose,
    ) -> None:
        """The objects to `skip` are tracked elsewhere."""
        unscheduled = scheduler.unscheduled if isinstance(scheduler, SeveralSchedulers) else ()
        scheduled = {name: member for name, member in optimizer_roots(optimizer).items() if member not in unscheduled}
        self._optimizers = list(scheduled.values())
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._roots = dict(zip(scheduled, members_of(scheduler), strict=True))
        """Each scheduler goes by the name of its optimizer."""
        skipped_ids = ids_of([*skip, *members_of(optimizer), *parameters.values()])
        self._tracker = Tracker(self._roots, skipped_ids, _LIMITS, device, may_lose)

    def read(self) -> dict[str, Any]:
        """Checkpoints hold the result."""
        rates = {name: group["lr"] for name, group in self._groups_by_name().items() if "lr" in group}
        return {"changes": self._tracker.pack(self._tracker.changes(compare=False)), "rates": rates}

    def contents(self) -> object:
        """Return a value that is equal for equal states."""
        state = self.read()
        changes = [
            (path, pickled, [tensor.tolist() for tensor in tensors]) for path, pickled, tensors in state["changes"]
        ]
        return changes, [float(rate) for rate in state["rates"].values() if rate is not None]

    def save(self) -> Callable[[], None]:
        """Return a function that puts the schedulers and their groups back as they are now."""
        saved = self._tracker.save()
        groups = [(group, dict(group)) for optimizer in self._optimizers for group in optimizer.param_groups]
        rates = [(group["lr"], group["lr"].clone()) for group, _ in groups if torch.is_tensor(group.get("lr"))]

        def put_back() -> None:
            saved.put_back()
            for group, settings in groups:
                group.update(settings)
            for rate, value in rates:
                rate.copy_(value)

        return put_back

    def write(self, of_ranks: Sequence[dict[str, Any]]) -> None:
        """Take what `read` has returned on all ranks. Those that have had this one's parameters count most."""
        groups = self._groups_by_name()
        nearest_first = sorted(of_ranks, key=lambda saved: -len(groups.keys() & saved["rates"].keys()))
        self._tracker.reset()
        for root in self._roots:
            by_rank = [[packed for packed in saved["changes"] if packed[0][0] == root] for saved in nearest_first]
            for packed in next(filter(None, by_rank), []):
                with suppress(UnknownObject):  # It is about a group that this rank lacks.
                    self._tracker.apply([packed])
        for saved in reversed(nearest_first):
            for name in groups.keys() & saved["rates"].keys():
                _set_rate(groups[name], saved["rates"][name])

    def _groups_by_name(self) -> dict[str, dict[str, Any]]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return {self._names[id(parameter)]: group for group in groups for parameter in group["params"]}


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group.get("lr"), torch.Tensor):
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = copy.deepcopy(rate)
