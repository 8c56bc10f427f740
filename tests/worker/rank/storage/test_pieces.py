"""However ranks share a tensor, torch's own reader gets it back whole."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from stageward_worker.rank.parallel.sharding import Place
from stageward_worker.rank.storage import checkpoints
from stageward_worker.rank.storage.manifests import Damaged, Manifest
from stageward_worker.rank.storage.pieces import Piece


def save(folder, whole, places):
    for rank, place in enumerate(places):
        checkpoints.write_part({"model.0.weight": Piece(place.cut(whole), place)}, folder, rank)
    checkpoints.seal(folder, Manifest(version=1, step=1), ranks=len(places))


@pytest.mark.parametrize("seed", range(30))
def test_slices_and_runs_of_any_shape_make_one_entry(tmp_path, seed):
    pick = random.Random(seed)
    shape = [pick.randint(2, 5) for _ in range(pick.randint(1, 4))]
    dimension, parts, size = pick.randrange(len(shape)), pick.randint(1, 3), torch.Size(shape).numel()
    bounds = sorted({0, size, *pick.choices(range(size), k=2)})
    places = [Place(shape, dimension, part, parts, *run) for part in range(parts) for run in pairwise(bounds)]
    whole = torch.arange(size * parts).view(places[0].whole_shape())
    save(tmp_path, whole, places)
    read = {"model.0.weight": torch.full_like(whole, -1)}
    dcp.load(read, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(read["model.0.weight"], whole)


def test_an_entry_with_a_piece_missing_is_refused(tmp_path):
    save(tmp_path, torch.ones(4, 3), [Place([2, 3], 0, 0, 2, 0, 6)])
    with pytest.raises(Damaged, match=r"only part of model\.0\.weight"):
        checkpoints.read_entries(SimpleNamespace(layers={0: None}, sharding=None), tmp_path, num_layers=1)
