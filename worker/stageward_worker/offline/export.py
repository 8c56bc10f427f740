"""Makes a loadable model of a checkpoint, one layer at a time."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.job import Job, Pipeline, Workload
from stageward_worker.extras import require
from stageward_worker.rank.storage.checkpoints import read_sections
from stageward_worker.rank.storage.export import set_apart, splice
from stageward_worker.rank.storage.manifests import Damaged, Manifest, find_checkpoint
from stageward_worker.rank.storage.output import ADAPTER, EXTRA_STATE, MODEL
from stageward_worker.workloads.contract import layer_of
from stageward_worker.workloads.start import Start
from stageward_worker.workloads.whole.workload import SAVED_AS, under_model_names

Weights = dict[str, Any]


def export_checkpoint(source: Path, folder: Path, *, merge: bool, workload: Workload | None = None) -> tuple[Path, int]:
    """Write a checkpoint's model into `folder`, and return the checkpoint's path and its step.

    `source` is a checkpoint, or an output folder whose newest is meant. `workload` takes the place of the one that the
    checkpoint names.
    """
    try:
        saved = _Checkpoint(find_checkpoint(source))
        with _draft_for(folder) as draft:
            _export(saved, workload or saved.workload(), draft, merge=merge)
    except Damaged as damage:
        raise BadInput(f"The checkpoint in {source} is damaged: {damage}. Name an earlier one.") from None
    except BadInput as error:
        raise BadInput(str(error).removeprefix("resume: ")) from None
    except OSError as error:
        raise BadInput(f"Nothing was exported: {error}") from None
    return saved.path, saved.manifest.step


class _Checkpoint:
    """Reads the weights in a checkpoint, after it has matched its checksums."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.manifest.verify(path)
        self.names: list[str] = []
        """The names of all weights."""

        def note_name(section: str, name: str) -> bool:
            if section == "model":
                self.names.append(name)
            return False

        read_sections(path, note_name, is_verified=False)

    def layer(self, index: int) -> Weights:
        def is_wanted(section: str, name: str) -> bool:
            return section == "model" and layer_of(name) == index

        return read_sections(self.path, is_wanted, is_verified=bool(self.manifest.files))["model"]

    def workload(self) -> Workload | None:
        """Return the checkpoint's workload. The first release did not store it, so then None means one in Python."""
        if self.manifest.workload:
            return Workload.parse(self.manifest.workload)
        is_huggingface = all(re.match(r"\d+\.part\.", name) for name in self.names)
        if not is_huggingface:
            return None
        output = self.path.parent.parent
        if not (output / "config.json").exists():
            raise BadInput(f"{self.path} does not say what model it is of. Name its job file with --job.")
        return Workload(huggingface=str(output), args={"text": "unused"})


def _export(saved: _Checkpoint, workload: Workload | None, draft: Path, *, merge: bool) -> None:
    is_huggingface = workload is not None and bool(workload.huggingface)
    has_adapter = is_huggingface and any(".lora_" in name for name in saved.names)
    if merge and not has_adapter:
        raise BadInput(f"--merge: {saved.path} is of no job with 'lora', so there is nothing to merge. Leave it out.")
    if workload and is_huggingface:
        _export_huggingface(saved, workload, draft, merge=merge)
    else:
        indices = sorted({layer_of(name) for name in saved.names})
        layers: Iterable[Iterable[tuple[str, Any]]] = (saved.layer(index).items() for index in indices)
        if SAVED_AS in saved.manifest.data:
            layers = (under_model_names(weights, saved.manifest.data[SAVED_AS]) for weights in layers)
        _write(layers, draft / MODEL)


def _export_huggingface(saved: _Checkpoint, workload: Workload, draft: Path, *, merge: bool) -> None:
    require("transformers", "A Hugging Face model")
    from stageward_worker.workloads.huggingface.model.pretrained import Pretrained

    position = saved.manifest.data
    waived = Check.WEIGHTS, Check.ARCHITECTURE  # The job has passed them, or has waived them too.
    job = Job(steps=1, workload=workload, pipeline=Pipeline(ranks=1), waive=waived)
    model = Pretrained(job, Start(position=position))
    model.grow(position.get("vocabulary", 0))
    last = model.cut.num_layers - 1
    if merge:
        model.find_weights()
    elif not model.args.lora and _are_tied_apart(saved.layer(0) | saved.layer(last), model.cut.tied_names()):
        model.untie()
    if max(map(layer_of, saved.names)) > last:
        raise BadInput(f"{saved.path} is of a model with more layers than {workload.huggingface} has.")
    layers = (model.from_checkpoint(index, saved.layer(index), merge=merge) for index in range(last + 1))
    file_name = ADAPTER if model.args.lora and not merge else MODEL
    _write(layers, draft / file_name)
    model.save_extras(draft, merged=merge)


def _are_tied_apart(weights: Weights, tied_names: list[list[str]]) -> bool:
    """Whether the weights have different values under names that the model's config makes one parameter."""
    for names in tied_names:
        values = [weights[name] for name in names if name in weights]
        if not all(torch.equal(value, values[0]) for value in values):
            return True
    return False


def _write(layers: Iterable[Iterable[tuple[str, Any]]], file: Path) -> None:
    """Write the tensors into one safetensors file, with one layer in memory at a time, and other state beside it."""
    extra_state: Weights = {}
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        parts: list[Path] = []
        for weights in layers:
            tensors, others = set_apart(weights)
            part = Path(scratch, str(len(parts)))
            save_file(tensors, part)
            parts.append(part)
            extra_state |= others
        splice(parts, file)
    if extra_state:
        torch.save(extra_state, file.with_name(EXTRA_STATE))


@contextmanager
def _draft_for(folder: Path) -> Iterator[Path]:
    """Yield a place to write to. The folder gets its files only when all are whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} is not an empty folder, and is never overwritten. Name another.")
    draft = folder / ".draft"
    to_remove = draft if folder.exists() else folder  # A failure leaves no new folder behind.
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in list(draft.iterdir()):
            path.rename(folder / path.name)
        to_remove = draft
    finally:
        shutil.rmtree(to_remove)
