"""Follows the script's process groups: when they are made, who is in them, and when the script leaves them."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.frames import Stack, stack_from
from stageward_worker.script.watcher.makings import GroupMakings

DEFAULT_GROUP = "0"
FIRST_NCCL = "nccl"
"""What `ProcessGroupNCCL` calls itself. Its successor is `nccl2`, though a script asks for either as `nccl`."""

_LETTING_GO_S = 0.05


@dataclass
class KnownGroup:
    """A process group that this rank is, or has been, a member of."""

    key: str
    """What all its members call it. Torch's own name for a group that it has split may differ between them."""
    description: str
    process_group: Callable[[], Any]
    """A weak reference, so that the group ends when the script lets go of it."""
    gpu_backend: str = ""
    """The name of the back end that serves its CUDA tensors, unless that is gloo."""
    blocks_host: bool = False
    """Whether the host waits for each of its ops on the GPU. Torch then has no thread that sees them end."""
    members: list[int] = field(default_factory=list)
    """Their global ranks, once they are known."""
    splits: int = 0
    is_in_graph: bool = False
    """Whether a CUDA graph has ops of it. Replays are not counted, so its members' numbers may then drift apart."""

    @property
    def is_known(self) -> bool:
        """Whether its ops can prove anything."""
        return bool(self.members) and not self.is_in_graph

    def on_gpu(self) -> Any:
        """Return the back end that `gpu_backend` names, as long as the group lives."""
        group = self.process_group()
        return private_torch.cuda_backend(group) if group is not None and self.gpu_backend else None

    def collectives_issued(self) -> int:
        """Return how many its back end for GPUs has counted, or 0 if that does not count them."""
        with suppress(AttributeError, RuntimeError):
            return private_torch.collectives_issued(self.on_gpu())
        return 0

    def time_out_s(self) -> float:
        """Return the longest time-out of its back ends, or 0 if one does not tell. A script may change it any time."""
        with suppress(Exception):
            return max(private_torch.time_outs(self.process_group())).total_seconds()
        return 0.0


class Groups:
    """The groups of the current generation, by torch's names. Any thread may write, and the reporter reads."""

    def __init__(
        self, on_default_group: Callable[[int, int], None], on_gpu_group: Callable[[KnownGroup], None]
    ) -> None:
        """Each is called as such a group is made. `on_default_group` gets this process's rank and the group's size."""
        self._on_default_group = on_default_group
        self._on_gpu_group = on_gpu_group
        self._world: Any = None
        self.known: dict[str, KnownGroup] = {}
        self.makings = GroupMakings()
        self.changes = 0
        self.generation = 0
        """How often the default group has been made. Each time, the names of groups repeat."""
        self.generation_ns = 0
        """When it was last made."""
        self.timeout_s = 0.0
        """The time-out with which the default group was made."""
        self.has_left = False
        self.left_at: Stack = ()
        """Where the script has destroyed its groups, or has called `sys.exit`."""
        self.exits_with_error = False

    def install(self) -> None:
        self._world = private_torch.torchs_groups()
        private_torch.patch_groups(
            register=self._registering, set_default=self._starting_or_ending, destroy=self._destroying
        )
        private_torch.patch_exit(self._exiting)
        self.makings.install()

    def learn_members(self) -> None:
        """Fill in the members that are missing. Torch notes them only some time after it has made a group."""
        for group in list(self.known.values()):
            process_group = None if group.members else group.process_group()
            if process_group is not None:
                ranks = dict(self._world.pg_group_ranks.get(process_group, {}))
                group.members = sorted(ranks, key=ranks.__getitem__)

    def on_gpu(self) -> dict[str, KnownGroup]:
        return {name: group for name, group in list(self.known.items()) if group.gpu_backend}

    def serves_gpu(self, name: str) -> bool:
        group = self.known.get(name)
        return bool(group and group.gpu_backend)

    def key(self, name: str) -> str:
        return self.known[name].key if name in self.known else name

    def whole_key(self, name: str) -> str:
        """Return a key that tells the generations apart too. No group has none."""
        return f"{self.generation}/{self.key(name)}" if name else ""

    def global_rank(self, name: str, rank: int | None) -> int | None:
        members = self.known[name].members if name in self.known else []
        return members[rank] if rank is not None and 0 <= rank < len(members) else None

    def longest_time_out_s(self, names: Iterable[str]) -> float:
        """Return the longest time-out of the groups with these names, or 0 if any is not known."""
        groups = [self.known.get(name) for name in names]
        seconds = [group.time_out_s() if group and group.is_known else 0.0 for group in groups]
        return max(seconds, default=0.0) if all(seconds) else 0.0

    def note_split(self, parent_name: str, child: Any, ranks: list[int]) -> None:
        """Note a group that has been split off. Its key is the split's number in the parent, and its lowest rank."""
        parent = self.known.get(parent_name)
        if parent and child is not None:
            group = self._add(child.group_name, child)
            group.key = f"{parent.key}.{parent.splits}.{min(ranks, default=0)}"

    def _add(self, name: str, process_group: Any) -> KnownGroup:
        earlier = self.known.get(name)
        if earlier and earlier.process_group() is process_group:
            return earlier
        group = self.known[name] = KnownGroup(name, "", weakref.ref(process_group))
        self.changes += 1
        with suppress(Exception):  # It has no back end for CUDA, or is a class of the script's own.
            group.description = process_group.group_desc
            backend = private_torch.cuda_backend(process_group).name()
            group.gpu_backend = "" if backend == "gloo" else backend
        if group.gpu_backend:
            group.blocks_host = _is_blocking_wait_set()
            self._on_gpu_group(group)
        return group

    def _registering(self, register: Callable[..., None]) -> Callable[..., Any]:
        def register_process_group(name: str, process_group: Any, *args: Any, **kwargs: Any) -> None:
            register(name, process_group, *args, **kwargs)
            self._add(name, process_group)

        return register_process_group

    def _starting_or_ending(self, update: Callable[[Any], None]) -> Callable[..., Any]:
        def update_default_pg(process_group: Any) -> None:
            update(process_group)
            if process_group is not None:
                self._begin_generation(process_group)
                return
            self._leave()
            # gloo's threads need the GIL to free their last tensors. If DDP is dropped first, it joins them while it
            # holds the GIL, and the process hangs.
            time.sleep(_LETTING_GO_S)

        return update_default_pg

    def _destroying(self, destroy: Callable[..., None]) -> Callable[..., Any]:
        def destroy_process_group(group: Any = None, *args: Any, **kwargs: Any) -> None:
            # NCCL's shutdown waits for the other ranks, so a rank has left as soon as it begins that.
            self.learn_members()
            if group is None or group is self._world.default_pg:
                self._leave()
            destroy(group, *args, **kwargs)

        return destroy_process_group

    def _exiting(self, exit: Callable[..., None]) -> Callable[..., None]:
        def note_and_exit(*code: object) -> None:
            self.left_at = stack_from(sys._getframe())
            self.exits_with_error = code not in ((), (0,), (None,))
            exit(*code)

        return note_and_exit

    def _begin_generation(self, process_group: Any) -> None:
        self._on_default_group(process_group.rank(), process_group.size())
        default = self._add(process_group.group_name, process_group)
        default.members = list(range(process_group.size()))
        self.known = {process_group.group_name: default}
        self.generation_ns = time.time_ns()
        self.generation += 1
        self.makings.begin(self.generation)
        self.timeout_s = default.time_out_s()
        self.has_left = False
        self.left_at = ()
        self.changes += 1

    def _leave(self) -> None:
        self.learn_members()
        self.left_at = stack_from(sys._getframe())
        self.has_left = True
        self.changes += 1


def _is_blocking_wait_set() -> bool:
    setting = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return setting.lower() in ("1", "y", "yes", "t", "true")
