"""Fields that have been renamed in the code keep their names in the store."""

import json
from types import SimpleNamespace

from stageward_coordinator.pipeline.plans import PlanNotes
from stageward_coordinator.records import JobRecord
from stageward_coordinator.submission import JobSpec
from stageward_coordinator.watchdog.jobs.commands import End, LastSave
from stageward_coordinator.watchdog.jobs.stored import StoredJob, SupervisorRecord


def test_why_a_last_save_has_failed():
    record = SupervisorRecord(ending=End("failed", saving=LastSave(problem="The disk is full.")))
    stored = json.loads(record.model_dump_json(by_alias=True))
    assert stored["ending"]["saving"]["trouble"] == "The disk is full."
    assert SupervisorRecord.model_validate(stored) == record


def test_the_notes_of_a_pipeline():
    as_stored = {"no_forecasts": True, "spreads": [{"from_attempt": 3, "size": [2, 1]}]}
    record = JobRecord(id="a", name="a", steps=1, ranks=2, output="/out")
    job = StoredJob(SimpleNamespace(put=lambda *_: None), record, JobSpec(job=JobSpec.stand_in().job, **as_stored))
    notes = job.read_notes(PlanNotes)
    assert (notes.announces_shapes, notes.size_periods[0].from_attempt) == (True, 3)
    notes.announces_shapes = False
    job.write_notes(notes)
    assert job.spec.model_extra.items() >= (as_stored | {"no_forecasts": False}).items()
