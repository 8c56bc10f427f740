"""Holds a job that resumes against the one that it continues, so that it destroys nothing and pretends nothing."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.finetuning import USUAL_LENGTH
from stageward.spec.job import Job
from stageward_worker.rank.storage.manifests import Damaged, Manifest, checkpoints_in
from stageward_worker.rank.storage.output import ADAPTER, CHECKPOINTS, MANIFEST, METRICS, MODEL, MODEL_STEP
from stageward_worker.rank.storage.settings import DATA, Settings, settings_of_workload
from stageward_worker.workloads.contract import CheckedWorkload

_DECIDE_THE_RESULT = (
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
"""These settings, and those below them. The others say only how long the job runs, and how that is done."""
_OF_AN_ADAPTER = ("workload.args.lora.alpha",)
_OF_THE_ORDER = ("seed", "workload.args.shuffle")


class Rerun:
    """A job whose state has just been loaded from the checkpoint with this `manifest`, or that has found none."""

    def __init__(self, workload: CheckedWorkload, settings: Settings, manifest: Manifest | None) -> None:
        self._workload = workload
        self._step = manifest.step if manifest else 0
        self._has_place_in_data = bool(manifest and manifest.data)
        self._changed = changed_settings(manifest, settings) if manifest else []

    def check_model_is_safe(self, folder: Path, passed_over: Sequence[str]) -> None:
        """Refuse to replace a finished model, unless the job goes on past that model or would make it again."""
        model = next((folder / name for name in (MODEL, ADAPTER) if (folder / name).exists()), None)
        if not model:
            return
        model_step = _step_of_model_in(folder)
        changed = _among(self._changed, _DECIDE_THE_RESULT)
        if not self._step:
            cause = "there is no sound checkpoint to go on from"
        elif self._step >= model_step or self._workload.steps > model_step:
            return
        elif changed:
            cause = f"its newest sound checkpoint is of step {self._step}, and the job differs in {', '.join(changed)}"
        elif self._workload.steps < model_step:
            cause = f"the job would end after step {self._workload.steps}"
        else:
            return
        refusal = (
            f"resume: {model} is the finished model of step {model_step}, and would be overwritten: {cause}. Choose "
            "another 'output', or move that folder away."
        )
        raise BadInput(" ".join([refusal, *passed_over]))

    def check_settings(self) -> list[str]:
        """Refuse settings that cannot take effect, or that void the checkpoint's state. Return warnings of the rest."""
        workload, listed = self._workload, ", ".join(self._changed)
        if self._step == workload.steps:
            return self._check_nothing_is_ignored()
        if workload.trains_adapter:
            self._refuse_changes(_OF_AN_ADAPTER, "its adapter would no longer do what it has learned")
        if self._has_place_in_data:
            self._refuse_changes(_OF_THE_ORDER, "some examples would be repeated and others left out")
        if not self._changed:
            return []
        return [f"The job goes on after step {self._step} with other settings than its checkpoint's: {listed}."]

    def _check_nothing_is_ignored(self) -> list[str]:
        """A job that has been shortened to its checkpoint's step is meant only to write that checkpoint's model."""
        length = "epochs" if self._workload.job.epochs else "steps"
        warning = f"Nothing was trained, as the checkpoint is already at the last step, {self._step}."
        ignored = ", ".join(_among(self._changed, _DECIDE_THE_RESULT))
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
        if changed := _among(self._changed, keys):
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
    named = [folder] if (folder / MANIFEST).exists() else []
    for checkpoint in named or [*reversed(checkpoints_in(folder / CHECKPOINTS).values())]:
        with suppress(Damaged):
            manifest = Manifest.read(checkpoint)
            args = {key.lower(): value for key, value in manifest.workload.get("args", {}).items()}
            return {"length": args.get("sequence_length", USUAL_LENGTH)} | manifest.data
    return {}


def changed_settings(manifest: Manifest, settings: Settings) -> list[str]:
    """A checkpoint without `settings` tells only of its workload's model and arguments, if of anything."""
    before = manifest.settings
    if not before and manifest.workload:
        before = settings_of_workload(manifest.workload)
        known = _among(settings, ("workload.huggingface", "workload.args"))
        settings = {key: settings[key] for key in known}
    elif not before:
        return []
    return sorted(key for key in before.keys() | settings.keys() if before.get(key) != settings.get(key))


def _among(keys: Iterable[str], sections: Sequence[str]) -> list[str]:
    return [key for key in keys if any(f"{key}.".startswith(f"{section}.") for section in sections)]


def _step_of_model_in(folder: Path) -> int:
    """A folder that does not say so has its model from no later than the last line of its metrics."""
    with suppress(FileNotFoundError, ValueError):
        return int((folder / MODEL_STEP).read_text())
    with suppress(FileNotFoundError, ValueError, LookupError):
        return int(json.loads((folder / METRICS).read_bytes().splitlines()[-1])["step"])
    return 0
