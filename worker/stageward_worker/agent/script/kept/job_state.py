"""All that one node has of one script's kept state. It outlives the ranks, and goes when the job has ended."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from stageward.topology import name_ranks
from stageward_proto import control_pb2 as pb
from stageward_worker.agent.keeper import Keeper
from stageward_worker.agent.script.kept import parts
from stageward_worker.agent.script.kept.disk import SavedSnapshot, StateOnDisk, write_file
from stageward_worker.agent.script.kept.packer import PartPacker
from stageward_worker.agent.script.kept.parts import PartManifest
from stageward_worker.snapshots.copies import Copier
from stageward_worker.snapshots.slots import Slots, Taken

_MOST_WITNESSES = 256


class FoundSnapshot(NamedTuple):
    """The files that a rank can go on from."""

    folder: Path
    manifest: PartManifest
    is_on_disk: bool


class KeptJobState:
    """The methods that read or write files block, and are for threads."""

    def __init__(self, job: str, disk: StateOnDisk, keeper: Keeper, scratch: Path) -> None:
        self._job = job
        self.disk = disk
        self._keeper = keeper
        self._scratch = scratch / f"state-{job}"
        self.settings: Mapping[str, Any] | None = None
        """Those of the script, once one of its ranks has asked for its state."""
        self.warnings: dict[str, None] = {}
        self._packers: dict[int, PartPacker] = {}
        self._witnesses: dict[str, str] = {}
        """Fingerprints of weights, by their step and rank, oldest first."""
        self._unpacking = threading.Lock()
        self._unpacked: dict[int, PartManifest] = {}
        """The parts that are in the folder of `_unpacked_for`, by their rank."""
        self._unpacked_for = 0
        """An attempt."""

    def packer_for(self, assignment: pb.Assignment) -> PartPacker:
        if assignment.rank not in self._packers:
            self._packers[assignment.rank] = PartPacker(assignment)
        packer = self._packers[assignment.rank]
        packer.copier.assignment = assignment
        return packer

    @property
    def is_packing(self) -> bool:
        return any(packer.is_packing for packer in self._packers.values())

    def slots_of(self, rank: int) -> Slots:
        return self._keeper.slots_of(self._job, rank)

    def new_folder(self) -> Path:
        self._scratch.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def witness(self, name: str, weights: str) -> str | None:
        """Take a fingerprint of some weights, and return the one that this name has had before."""
        earlier = self._witnesses.pop(name, None)
        self._witnesses[name] = weights
        if len(self._witnesses) > _MOST_WITNESSES:
            del self._witnesses[next(iter(self._witnesses))]
        return earlier

    # Going on.

    def find(self, assignment: pb.Assignment, *, of_all_ranks: bool) -> FoundSnapshot | None:
        """Return the snapshot that the order names, or else the newest on disk."""
        order = assignment.order
        if not order.HasField("snapshot"):
            return self._find_on_disk()
        is_same_size = len(order.snapshot_sources) == int(assignment.environment["WORLD_SIZE"])
        ranks = [assignment.rank] if is_same_size and not of_all_ranks else sorted(order.snapshot_sources)
        with self._unpacking:  # The node's ranks share one folder.
            if self._unpacked_for != order.attempt:
                self._delete_unpacked()
                self._unpacked_for = order.attempt
            for rank in ranks:
                if rank not in self._unpacked:
                    self._unpacked[rank] = self._unpack(self._open_part(assignment, rank))
            return FoundSnapshot(self._unpacked_folder, self._unpacked[ranks[0]], is_on_disk=False)

    def forget_unpacked(self) -> None:
        with self._unpacking:
            self._delete_unpacked()

    @property
    def _unpacked_folder(self) -> Path:
        return self._scratch / f"for-attempt-{self._unpacked_for}"

    def _delete_unpacked(self) -> None:
        self._unpacked = {}
        shutil.rmtree(self._unpacked_folder, ignore_errors=True)

    def _unpack(self, part: IO[bytes]) -> PartManifest:
        with parts.opened(part) as (manifest, files):
            for file in files:
                write_file(file, self._unpacked_folder, lambda: None, is_durable=False)
        return manifest

    def _open_part(self, assignment: pb.Assignment, rank: int) -> IO[bytes]:
        """Open a part of the order's snapshot: in this node's memory, or else after fetching it."""
        order = assignment.order
        taken = Taken(order.snapshot.step, order.snapshot.attempt)
        held = self._keeper.open(self._job, rank, taken)
        return held or Copier(assignment, lambda _: None).fetch(order.snapshot_sources[rank], rank, taken)

    def _find_on_disk(self) -> FoundSnapshot | None:
        for folder in self.disk.unreadable():
            self._pass_over(folder, "its files are damaged, or their writing was cut short")
        for saved in self.disk.snapshots():
            obstacle = self._why_unusable(saved)
            if obstacle:
                self._pass_over(saved.folder, obstacle)
                continue
            for manifest in saved.manifests:
                self._witnesses = manifest.witnesses | self._witnesses
            return FoundSnapshot(saved.folder, saved.first, is_on_disk=True)
        return None

    def _pass_over(self, folder: Path, obstacle: str) -> None:
        self.warnings[f"The state that is kept in {folder} is not used, because {obstacle}."] = None

    def _why_unusable(self, saved: SavedSnapshot) -> str:
        now = self.settings or {}
        then = saved.first.settings
        changed = sorted(name for name in {*now, *then} if now.get(name) != then.get(name))
        if changed:
            return f"the script differs in its {', '.join(changed)}"
        if saved.missing_ranks:
            return (
                f"the files of {name_ranks(saved.missing_ranks)} are missing or damaged. Their writing was cut short, "
                "or the nodes do not share that folder (script.state_folder)"
            )
        return ""

    # Ending.

    def write(self, assignment: pb.Assignment, ranks: Iterable[int], on_block: Callable[[], None]) -> Path | None:
        """Write these ranks' parts of the order's snapshot to disk, and return its folder if there were any."""
        folder = None
        for rank in ranks:
            folder = self.disk.write(self._open_part(assignment, rank), self._witnesses, on_block)
        return folder

    def write_all_held(self) -> None:
        """With no coordinator to choose a step, write what this node holds until the nodes have made one whole."""
        held = [snapshot for snapshot in self._keeper.held() if snapshot.job == self._job]
        for snapshot in sorted(held, key=lambda each: (-each.id.attempt, -each.id.step, each.is_copy)):
            if not self.disk.has_whole(self._job, snapshot.id.step):
                part = self._keeper.open(self._job, snapshot.rank, Taken(snapshot.id.step, snapshot.id.attempt))
                if part:
                    self.disk.write(part, self._witnesses, lambda: None)

    def close(self, *, has_succeeded: bool) -> None:
        """Delete the job's temporary files. After a success, the same command is to begin anew."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        if has_succeeded and self.settings is not None:
            self.disk.delete(self.settings)
