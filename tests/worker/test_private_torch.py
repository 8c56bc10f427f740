"""The trials of torch's private parts: they pass on this torch, and each notices a change."""

import pytest
import torch

from stageward.errors import BadInput
from stageward_worker import private_torch
from stageward_worker.reliance import Reliance
from tests.support.changed_torch import CHANGES

RELIANCES = {name: value for name, value in vars(private_torch).items() if isinstance(value, Reliance)}


def among(kind):
    return [name for name, reliance in RELIANCES.items() if reliance in kind]


@pytest.fixture(autouse=True)
def _nothing_is_tried(monkeypatch):
    for reliance in RELIANCES.values():
        monkeypatch.setattr(reliance, "is_tried", False)
        monkeypatch.setattr(reliance, "fault", None)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # Those are of earlier tests' garbage.
def test_every_part_works_in_this_torch_and_no_trial_draws_a_number():
    generator = torch.get_rng_state()
    for reliance in RELIANCES.values():
        reliance.try_out()
    assert [reliance.complaint() for reliance in RELIANCES.values() if not reliance.holds] == []
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("name", among(private_torch.ESSENTIAL))
def test_a_change_to_an_essential_part_is_refused_with_torchs_version(name):
    with CHANGES[name](), pytest.raises(BadInput) as refusal:
        private_torch.try_all()
    assert f"cannot use {RELIANCES[name].parts} in torch {torch.__version__}" in str(refusal.value)


@pytest.mark.parametrize("name", among(private_torch.OPTIONAL))
def test_a_change_to_an_optional_part_turns_off_only_what_it_serves(name):
    with CHANGES[name]():
        private_torch.try_all()
    (warning,) = private_torch.warnings_about_torch()
    assert warning.endswith(f"So {RELIANCES[name].consequence}.")


@pytest.mark.parametrize("name", ["fake_tensors", "torchscript", "sleep_kernels", "compiler_backends"])
def test_a_change_to_a_part_that_few_need_stops_only_those(name):
    with CHANGES[name]():
        private_torch.try_all()
        with pytest.raises(BadInput, match=RELIANCES[name].consequence):
            RELIANCES[name].require()
    assert private_torch.warnings_about_torch() == []
