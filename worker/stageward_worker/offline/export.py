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

Weights = dict[str, Any]


def export_checkpoint(source: Path, folder: Path, *, merge: bool, workload: Workload | None = None) -> tuple[Path, int]:
    """`source` is a checkpoint, or an output folder whose newest is meant. Return that checkpoint and its step.

    `workload` takes the place of the one that the checkpoint names.
    """
    try:
        saved = _Saved(find_checkpoint(source))
        with _drafted(folder) as draft:
            _export(saved, workload or saved.workload(), draft, merge=merge)
    except Damaged as damage:
        raise BadInput(f"The checkpoint in {source} is damaged: {damage}. Name an earlier one.") from None
    except BadInput as error:
        raise BadInput(str(error).removeprefix("resume: ")) from None
    except OSError as error:
        raise BadInput(f"Nothing was exported: {error}") from None
    return saved.path, saved.manifest.step


class _Saved:
    """The weights in a checkpoint, which has matched its checksums."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, Manifest.read(path)
        self.manifest.verify(path)
        self.names: list[str] = []

        def note_name(section: str, name: str) -> bool:
            self.names += [name] * (section == "model")
            return False

        read_sections(path, note_name, is_verified=False)

    def layer(self, index: int) -> Weights:
        def is_wanted(section: str, name: str) -> bool:
            return section == "model" and layer_of(name) == index

        return read_sections(self.path, is_wanted, is_verified=bool(self.manifest.files))["model"]

    def workload(self) -> Workload | None:
        """The first release did not note the workload. None stands for one in Python."""
        if self.manifest.workload:
            return Workload.parse(self.manifest.workload)
        if not all(re.match(r"\d+\.part\.", name) for name in self.names):
            return None
        if not ((output := self.path.parent.parent) / "config.json").exists():
            raise BadInput(f"{self.path} does not say what model it is of. Name its job file with --job.")
        return Workload(huggingface=str(output), args={"text": "unused"})


def _export(saved: _Saved, workload: Workload | None, draft: Path, *, merge: bool) -> None:
    if merge and not any(".lora_" in name for name in saved.names if workload and workload.huggingface):
        raise BadInput(f"--merge: {saved.path} is of no job with 'lora', so there is nothing to merge. Leave it out.")
    if not (workload and workload.huggingface):
        _write((saved.layer(index).items() for index in sorted(set(map(layer_of, saved.names)))), draft / MODEL)
        return
    require("transformers", "A Hugging Face model")
    from stageward_worker.workloads.huggingface.model.pretrained import Pretrained

    position = saved.manifest.data
    waived = Check.WEIGHTS, Check.ARCHITECTURE  # The job has passed them, or has waived them too.
    model = Pretrained(
        Job(steps=1, workload=workload, pipeline=Pipeline(ranks=1), waive=waived), Start(position=position)
    )
    model.grow(position.get("vocabulary", 0))
    last = model.cut.num_layers - 1
    if merge:
        model.find_weights()
    elif not model.args.lora:
        ends = saved.layer(0) | saved.layer(last)
        copies = ([ends[name] for name in names if name in ends] for names in model.cut.tied_names())
        if any(not torch.equal(copy, each[0]) for each in copies for copy in each):
            model.untie()
        del ends
    if max(map(layer_of, saved.names)) > last:
        raise BadInput(f"{saved.path} is of a model with more layers than {workload.huggingface} has.")
    layers = (model.from_checkpoint(index, saved.layer(index), merge=merge) for index in range(last + 1))
    _write(layers, draft / (ADAPTER if model.args.lora and not merge else MODEL))
    model.save_extras(draft, merged=merge)


def _write(layers: Iterable[Iterable[tuple[str, Any]]], file: Path) -> None:
    extra_state: Weights = {}
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        parts: list[Path] = []
        for weights in layers:
            tensors, others = set_apart(weights)
            parts.append(Path(scratch, str(len(parts))))
            save_file(tensors, parts[-1])
            extra_state |= others
        splice(parts, file)
    if extra_state:
        torch.save(extra_state, file.with_name(EXTRA_STATE))


@contextmanager
def _drafted(folder: Path) -> Iterator[Path]:
    """Yield a place to write to. The folder gets its files only when all are whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} is not an empty folder, and is never overwritten. Name another.")
    is_new, draft = not folder.exists(), folder / ".draft"
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in list(draft.iterdir()):
            path.rename(folder / path.name)
        is_new = False
    finally:
        shutil.rmtree(folder if is_new else draft)
