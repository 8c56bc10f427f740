"""Checks a job that resumes against the one that it continues, so that no model is lost and no setting ignored."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageward.checkpoint_names import CHECKPOINTS, checkpoints_in
from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.finetuning import USUAL_LENGTH
from stageward.spec.job import Job
from stageward_worker.rank.storage.manifests import Damaged, Manifest
from stageward_worker.rank.storage.output import ADAPTER, MANIFEST, METRICS, MODEL, MODEL_STEP
from stageward_worker.rank.storage.settings import DATA, Settings, settings_of_workload
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.whole.workload import SAVED_AS

_RESULT_SETTINGS = (
    "workload",
    DATA,
    "seed",
    "precision",
    "clip_grad_norm",
    "pipeline.microbatches",
    "data_parallel.ranks",
    "eval",
    "env",
)
"""These settings and those below them decide the result. The others say only how long the job runs, and how."""
_ADAPTER_SETTINGS = ("workload.args.lora.alpha",)
_DATA_ORDER_SETTINGS = ("seed", "workload.args.shuffle")


class Rerun:
    """A job whose state has just been loaded from the checkpoint with this `manifest`, or that has found none."""

    def __init__(self, workload: CheckedWorkload, settings: Settings, manifest: Manifest | None) -> None:
        self._workload = workload
        self._step = manifest.step if manifest else 0
        self._has_place_in_data = bool(manifest and manifest.data.keys() - {SAVED_AS})
        self._changed = changed_settings(manifest, settings) if manifest else []

    def check_model_is_safe(self, folder: Path, passed_over: Sequence[str]) -> None:
        """Refuse to replace a finished model, unless the job goes on past that model or would make it again."""
        models = [folder / name for name in (MODEL, ADAPTER) if (folder / name).exists()]
        if not models:
            return
        model_step = _step_of_model_in(folder)
        cause = self._why_model_would_be_lost(model_step)
        if not cause:
            return
        refusal = (
            f"resume: {models[0]} is the finished model of step {model_step}, and would be overwritten: {cause}. "
            "Choose another 'output', or move that folder away."
        )
        raise BadInput(" ".join([refusal, *passed_over]))

    def _why_model_would_be_lost(self, model_step: int) -> str | None:
        if not self._step:
            return "there is no sound checkpoint to go on from"
        if self._step >= model_step or self._workload.steps > model_step:
            return None
        changed = _among(self._changed, _RESULT_SETTINGS)
        if changed:
            return f"its newest sound checkpoint is of step {self._step}, and the job differs in {', '.join(changed)}"
        if self._workload.steps < model_step:
            return f"the job would end after step {self._workload.steps}"
        return None

    def check_settings(self) -> list[str]:
        """Refuse changed settings that cannot take effect or do not fit the checkpoint. Return warnings of the rest."""
        if self._step == self._workload.steps:
            return self._check_nothing_is_ignored()
        if self._workload.trains_adapter:
            self._refuse_changes(_ADAPTER_SETTINGS, "its adapter would no longer do what it has learned")
        if self._has_place_in_data:
            self._refuse_changes(_DATA_ORDER_SETTINGS, "some examples would be repeated and others left out")
        if not self._changed:
            return []
        listed = ", ".join(self._changed)
        return [f"The job goes on after step {self._step} with other settings than its checkpoint's: {listed}."]

    def _check_nothing_is_ignored(self) -> list[str]:
        """Check a job that has no step left to train.

        One that has been shortened to its checkpoint's step is meant only to write that checkpoint's model.
        """
        length = "epochs" if self._workload.job.epochs else "steps"
        warning = f"Nothing was trained, as the checkpoint is already at the last step, {self._step}."
        ignored = ", ".join(_among(self._changed, _RESULT_SETTINGS))
        if not ignored:
            return [warning]
        if length in self._changed:
            return [f"{warning} So these changed settings have had no effect: {ignored}."]
        raise BadInput(
            f"resume: the checkpoint is at the last step, {self._step}, so nothing would be trained, but the job "
            f"differs from the one that wrote it in {ignored}. To train with these settings from the start, choose "
            f"another 'output' and leave 'resume' out. To go on with them, raise '{length}'."
        )

    def _refuse_changes(self, keys: Sequence[str], harm: str) -> None:
        changed = _among(self._changed, keys)
        if changed:
            self._workload.job.refuse(
                Check.RESUME,
                f"resume: the job differs from the one that wrote the checkpoint in {', '.join(changed)}, so {harm}. "
                "Set that back.",
            )


def position_to_go_on_from(job: Job) -> dict[str, Any]:
    """Return the place in the data of the newest checkpoint that a Hugging Face job may resume from, if there is any.

    One that does not note its examples' length was made with the length that it was given, or else with the usual one.
    """
    if not job.resume:
        return {}
    folder = Path(job.resume_path or job.output or "")
    if (folder / MANIFEST).exists():
        candidates = [folder]
    else:
        candidates = list(reversed(checkpoints_in(folder / CHECKPOINTS).values()))
    for checkpoint in candidates:
        with suppress(Damaged):
            manifest = Manifest.read(checkpoint)
            args = {key.lower(): value for key, value in manifest.workload.get("args", {}).items()}
            return {"length": args.get("sequence_length", USUAL_LENGTH)} | manifest.data
    return {}


def changed_settings(manifest: Manifest, settings: Settings) -> list[str]:
    """Return the keys of the settings that differ from the checkpoint's.

    An older checkpoint without `settings` tells only of its workload's model and arguments, if of anything.
    """
    before = manifest.settings
    if not before:
        if not manifest.workload:
            return []
        before = settings_of_workload(manifest.workload)
        comparable = _among(settings, ("workload.huggingface", "workload.args"))
        settings = {key: settings[key] for key in comparable}
    return sorted(key for key in before.keys() | settings.keys() if before.get(key) != settings.get(key))


def _among(keys: Iterable[str], sections: Sequence[str]) -> list[str]:
    """Return the keys that are one of `sections`, or lie below one."""
    prefixes = tuple(f"{section}." for section in sections)
    return [key for key in keys if key in sections or key.startswith(prefixes)]


def _step_of_model_in(folder: Path) -> int:
    """Return the step of a folder's model. If that is not recorded, it is no later than the metrics' last line."""
    with suppress(FileNotFoundError, ValueError):
        return int((folder / MODEL_STEP).read_text())
    with suppress(FileNotFoundError, ValueError, LookupError):
        last_line = (folder / METRICS).read_bytes().splitlines()[-1]
        return int(json.loads(last_line)["step"])
    return 0
