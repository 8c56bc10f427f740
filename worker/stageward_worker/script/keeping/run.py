"""Decides when a training run takes a snapshot, and which one it goes on from."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stageward_worker.interprocess.snapshot_share import TIME_SHARE
from stageward_worker.script.keeping import gpus, randomness
from stageward_worker.script.keeping.agent_link import AgentLink
from stageward_worker.script.keeping.meetings import Offer, meetings_of_world
from stageward_worker.script.watcher.steps import Steps
from stageward_worker.script.watcher.weights import fingerprint, local_part

_WARM_UP_S = 1.0
"""This much of the first snapshot's time goes into imports and caches, and says nothing about the next."""
_ASK_AGAIN_S = 0.05
"""How soon a rank comes back whose agent is still busy with the last snapshot."""
_RETRY_S = 10.0
_PATIENCE_S = (1.0, 60.0)
"""The least and the most that a rank waits for the others at a meeting."""
_MISSED_MEETINGS = 6
"""After this many in a row, the user is told."""
_BYTES_PER_TRAINED_BYTE = 4
"""A guess at the size of the first snapshot, with Adam's two moments and a copy in full precision."""
_OTHER_BITS = (
    "Step {step} has come out differently than before the restart, so the script will not end with the bits of an "
    "undisturbed run. The state of step {kept} was restored, and the cause lies outside it. Likely: {causes}."
)


class KeptSnapshot(NamedTuple):
    """The files that a run has saved after one of its steps."""

    folder: Path
    step: int
    ranks: int
    """How many ranks have saved it."""


class KeepingProcess:
    """What all training runs in one process share. A script may train several times, one run after another."""

    def __init__(self, agent: AgentLink, steps: Steps) -> None:
        self.agent = agent
        self.steps = steps
        self.settings: Mapping[str, object] = {}
        """Those of the first run. State on disk is taken up only by a script that has the same."""
        self.runs = 0
        self.kept_run: int | None = None
        """The number of the run that has left a snapshot in an earlier attempt, or 0. None until the agent is asked."""
        self.is_refused = False
        """Whether the agent keeps the state of another process for this rank."""
        self.total_steps = 0
        """The steps of all runs so far."""


class TrainingRun:
    """One `Trainer.train`, `Trainer.fit` or `keep`. Its steps have the numbers that its framework gives them."""

    def __init__(self, process: KeepingProcess, settings: Mapping[str, object], models: Sequence[torch.nn.Module]):
        self._process = process
        self._agent = process.agent
        self._models = models
        process.runs += 1
        process.settings = process.settings or {**settings, "parameters": _names_digest(models)}
        self._number = process.runs
        self._steps_before = process.total_steps
        self._meetings = meetings_of_world(f"run {self._number}")
        self.rank = self._meetings.rank
        self.ranks = self._meetings.ranks
        self.doubts: list[str] = []
        """What the framework does not restore, and so may make a step come out differently after a restart."""

        self._found: dict[str, Any] = {}
        """The agent's answer about the newest snapshot."""
        self._witness_step = 0
        """The step after the last snapshot. A restart does it again, so its result can be compared."""
        self._restored_step = 0
        self._meet_at = 0
        self._missed_meetings = 0
        self._met = (0, time.monotonic())
        """The step and the time of the last meeting."""
        self._due_at = 0.0
        self._has_saved = False

    @property
    def is_current(self) -> bool:
        return self._number == self._process.runs

    # Going on.

    def find_snapshot(self, *, of_all_ranks: bool) -> KeptSnapshot | None:
        """Return this run's newest snapshot. Without `of_all_ranks`, its folder may have only this rank's files."""
        process = self._process
        if process.kept_run in (None, self._number):
            self._found = self._ask_for_snapshot(of_all_ranks=of_all_ranks)
            process.is_refused = "is_refused" in self._found
            process.kept_run = self._found["note"]["run"] if "note" in self._found else 0
        if self._is_before_kept_run:
            self._agent.warn(
                f"The script trains several times, and only the state of its latest run, number {process.kept_run}, "
                "is kept. The earlier runs are done again."
            )
        if process.kept_run != self._number:
            return None
        note = self._found["note"]
        return KeptSnapshot(Path(self._found["folder"]), note["step"], note["ranks"])

    def _ask_for_snapshot(self, *, of_all_ranks: bool) -> dict[str, Any]:
        """Raise if another rank has found another snapshot, rather than train replicas that differ."""
        found = self._agent.ask("find", settings=self._process.settings, of_all_ranks=of_all_ranks)
        own = f"step {found['step']}" if "step" in found else "no step"
        others = self._meetings.first_word("found", own)
        if others != own:
            raise RuntimeError(
                f"Stageward has found the kept state of {own} for rank {self.rank}, and of {others} for another. "
                "All nodes have to see the same script.state_folder."
            )
        return found

    @property
    def _is_before_kept_run(self) -> bool:
        """Whether a later run has a snapshot, which this one must not replace."""
        return self._number < (self._process.kept_run or 0)

    def go_on_from(self, snapshot: KeptSnapshot) -> None:
        """Take note that the framework is about to load this."""
        self._process.steps.go_on_after(self._steps_before + snapshot.step)
        self._met = (snapshot.step, time.monotonic())
        if self._found["is_on_disk"]:
            self._agent.warn(
                f"The script goes on after step {snapshot.step}, from the state that an earlier launch has left in "
                f"{snapshot.folder}. To start over, delete that folder."
            )
        if snapshot.ranks == self.ranks:
            self._restored_step = snapshot.step
            self._witness_step = snapshot.step + 1
        else:
            self._agent.warn(
                f"The state of step {snapshot.step} was kept by {snapshot.ranks} ranks, and goes on with {self.ranks}. "
                "They divide the data differently, so equal bits end there."
            )

    def warn(self, text: str) -> None:
        self._agent.warn(text)

    # Keeping.

    def count(self, step: int) -> None:
        """Take note of a finished step. Every rank has to call this, and then `offer_snapshot` wherever it may."""
        self._process.total_steps = self._steps_before + step
        self._process.steps.count_as(self._process.total_steps)
        if self._witness_step and step >= self._witness_step:
            self._witness_step = 0
            self._compare_with_earlier_attempt(step)

    def offer_snapshot(self, step: int, save: Callable[[Path], None]) -> None:
        """Call `save` with an empty folder, if all ranks agree that a snapshot is due."""
        if step < self._meet_at or self._is_before_kept_run or self._process.is_refused:
            return
        step_s = self._time_steps(step)
        offer, folder = self._make_offer(step, step_s)
        if not offer.steps_to_wait:
            # If the step's collectives have not paired up, a rank stays here, and no state is kept that they may spoil.
            gpus.finish_queued_work()
        least_s, most_s = _PATIENCE_S
        agreed = self._meetings.hold(offer, min(least_s + 2 * step_s, most_s))
        if agreed is None:
            self._note_missed_meeting(step)
            return
        self._missed_meetings = 0
        self._meet_at = agreed.step + agreed.steps_to_wait
        if not agreed.steps_to_wait:
            self._take_snapshot(step, save, Path(folder), agreed.whole_step)
            self._met = (step, time.monotonic())

    def finish(self) -> None:
        self._process.steps.count_by_optimizer()

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """Yield those that are trained."""
        for model in self._models:
            yield from (parameter for parameter in model.parameters() if parameter.requires_grad)

    def _time_steps(self, step: int) -> float:
        """Return the mean time of the steps since the last meeting."""
        earlier_step, earlier_at = self._met
        now = time.monotonic()
        self._met = (step, now)
        return (now - earlier_at) / max(1, step - earlier_step)

    def _make_offer(self, step: int, step_s: float) -> tuple[Offer, str]:
        """Return the offer, and the folder to save in if it comes to that."""
        guess = 0 if self._has_saved else sum(local_part(parameter).nbytes for parameter in self.parameters())
        try:
            room = self._agent.ask("room", guessed_bytes=_BYTES_PER_TRAINED_BYTE * guess)
        except OSError:
            room = {"folder": "", "whole_step": 0}
        # Where the ranks compute on the processors, the agent's work takes their time too.
        agent_s = 0.0 if gpus.in_use() else room.get("agent_s", 0.0)
        due_in_s = self._due_at + agent_s / TIME_SHARE - time.monotonic()
        wait_s = max(due_in_s, 0.0 if room["folder"] else _ASK_AGAIN_S)
        return Offer(step, math.ceil(wait_s / step_s), room["whole_step"]), room["folder"]

    def _note_missed_meeting(self, step: int) -> None:
        self._meet_at = step + 2**self._missed_meetings
        self._missed_meetings += 1
        if self._missed_meetings == _MISSED_MEETINGS:
            self._agent.warn("No state is being kept, because the ranks do not come to the end of a step together.")

    def _take_snapshot(self, step: int, save: Callable[[Path], None], folder: Path, whole_step: int) -> None:
        began = time.monotonic()
        total_step = self._steps_before + step
        try:
            with randomness.left_unchanged():
                save(folder)
        except Exception as error:  # The script has not asked for this save, so it must not fail of it.
            self._agent.tell("failed", step=total_step, reason=f"{type(error).__name__}: {error}")
            rest_s = max(_RETRY_S, (time.monotonic() - began) / TIME_SHARE)
        else:
            note = {"run": self._number, "step": step, "ranks": self.ranks}
            self._agent.tell("saved", step=total_step, whole_step=whole_step, note=note)
            cost_s = time.monotonic() - began - (0.0 if self._has_saved else _WARM_UP_S)
            rest_s = cost_s / TIME_SHARE
            self._has_saved = True
            self._witness_step = step + 1
        self._due_at = time.monotonic() + rest_s

    def _compare_with_earlier_attempt(self, step: int) -> None:
        """Leave a fingerprint of the weights with the agent. If it has another of this step, tell the user."""
        weights = fingerprint(list(self.parameters()))
        name = f"{self.rank}/{self.ranks}"
        try:
            answer = self._agent.ask("witness", step=self._steps_before + step, name=name, weights=weights)
        except OSError:
            return
        if self._restored_step and answer["earlier"] not in (None, weights):
            causes = "; or ".join(self._likely_causes())
            self._agent.warn(_OTHER_BITS.format(step=step, kept=self._restored_step, causes=causes))
        self._restored_step = 0

    def _likely_causes(self) -> Iterator[str]:
        yield from self.doubts
        if self.ranks > 2:
            yield "DDP, if it is used, sums a process's first gradients in another order than its later ones"
        if torch.cuda.is_initialized() and not torch.are_deterministic_algorithms_enabled():
            yield "some kernels are not deterministic (see torch.use_deterministic_algorithms)"
        yield "the script has state of its own that is not saved"


def _names_digest(models: Sequence[torch.nn.Module]) -> str:
    """Sum up the parameters by their names. Their shapes may depend on the number of ranks."""
    names = [name for model in models for name, _ in model.named_parameters()]
    return hashlib.sha256(" ".join(names).encode()).hexdigest()[:12]
