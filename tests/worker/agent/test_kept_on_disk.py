"""A script's snapshot gets from its ranks' folders to disk and back, and is never used unless it is whole."""

import io
import math
import tarfile

import pytest

from stageward.spec.script_job import ScriptJob
from stageward_proto import control_pb2 as pb
from stageward_worker.agent.keeper import Keeper
from stageward_worker.agent.script.kept import parts
from stageward_worker.agent.script.kept.disk import StateOnDisk
from stageward_worker.agent.script.kept.job_state import KeptJobState

SETTINGS = {"lr": 0.001, "clip_at": math.inf}


def manifest_of(step, rank, ranks=2, settings=SETTINGS):
    note = {"run": 1, "step": step}
    return parts.PartManifest(job="j", attempt=2, step=step, rank=rank, ranks=ranks, settings=settings, note=note)


class Launches:
    """What one launch of a command writes, and what the next finds."""

    def __init__(self, folder, *command):
        self.folder = folder
        self.disk = StateOnDisk(ScriptJob.model_validate({"script": {"command": command}}), str(folder))

    def write(self, step, rank, **options):
        saved = self.folder / f"saved-{step}-{rank}"
        (saved / "inner").mkdir(parents=True)
        (saved / f"inner/rank-{rank}.pt").write_text(f"weights of step {step}")
        slot = io.BytesIO()
        parts.pack(saved, manifest_of(step, rank, **options), slot)
        return self.disk.write(slot, {}, lambda: None)

    def write_whole(self, step, **options):
        self.write(step, 0, **options)
        return self.write(step, 1, **options)

    def find(self, settings=SETTINGS):
        """Return the step that is gone on from, and the reasons for passing over others."""
        state = KeptJobState("next", self.disk, Keeper(), self.folder)
        state.settings = settings
        found = state.find(pb.Assignment(), of_all_ranks=True)
        return found and found.manifest.step, [warning.partition("because ")[2] for warning in state.warnings]


@pytest.fixture
def launches(tmp_path):
    return Launches(tmp_path, "train.py")


def test_a_part_gives_back_its_files_and_nothing_of_a_larger_one_before_it(tmp_path):
    (tmp_path / "a.pt").write_bytes(b"123")
    slot = io.BytesIO(b"x" * 100_000)
    parts.pack(tmp_path, manifest_of(3, 0), slot)
    assert b"xxx" not in slot.getvalue()
    with parts.opened(slot) as (manifest, files):
        assert (manifest.step, manifest.sizes) == (3, {"a.pt": 3})
        assert [(file.name, file.content.read()) for file in files] == [("a.pt", b"123")]


@pytest.mark.parametrize("name", ["../outside", "/outside"])
def test_no_file_of_a_part_is_written_outside_its_folder(tmp_path, name):
    slot = io.BytesIO()
    parts.pack(tmp_path, manifest_of(3, 0), slot)
    slot.seek(0)
    with tarfile.TarFile(fileobj=slot, mode="a") as archive:
        archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(OSError, match="no file of its own"), parts.opened(slot) as (_, files):
        list(files)


def test_a_snapshot_replaces_the_one_before_only_once_it_is_whole(launches):
    earlier = launches.write_whole(9)
    launches.write(10, 1)
    step, (reason,) = launches.find()
    assert (step, reason.startswith("the files of rank 0 are missing")) == (9, True)

    later = launches.write(10, 0)
    assert (launches.find(), earlier.exists()) == ((10, []), False)
    assert (later / "inner/rank-1.pt").read_text() == "weights of step 10"


def test_the_state_of_other_settings_or_another_command_is_neither_used_nor_deleted(launches, tmp_path):
    launches.write_whole(9)
    other = SETTINGS | {"lr": 0.002}
    assert launches.find(other) == (None, ["the script differs in its lr."])
    assert Launches(tmp_path, "train.py", "--large").find() == (None, [])
    launches.write_whole(20, settings=other)
    launches.disk.delete(other)
    assert launches.find() == (9, [])


DAMAGES = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[:40],
    "zeros": lambda text: bytes(len(text)),
    "another step": lambda text: text.replace(b'"run":1,"step":9', b'"run":1,"step":8'),
    "another key": lambda text: text.replace(b'"sizes"', b'"sized"'),
    "a name that no file has": lambda text: text.replace(b"inner", rb"\u0000"),
    "a later version": lambda text: text.replace(b'"version":1', b'"version":2'),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_manifest_is_passed_over_with_a_warning(launches, damage, ranks):
    for rank in range(ranks):
        manifest = launches.write(9, rank, ranks=ranks) / f".stageward/{rank}.json"
    manifest.write_bytes(DAMAGES[damage](manifest.read_bytes()))
    step, (reason,) = launches.find()
    assert (step, "damaged" in reason) == (None, True)
