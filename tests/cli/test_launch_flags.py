"""torchrun's flags, as `stageward launch` reads them, and `--set`."""

import pytest
from torch.distributed.run import get_args_parser

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward.files import read_job
from stageward_cli.launch.flags import RendezvousFlags, _parser, read_flags


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


def read(line):
    return read_flags(line.split())


def test_every_spelling_of_every_flag_of_torchruns_is_known():
    theirs = {spelling.replace("_", "-") for action in get_args_parser()._actions for spelling in action.option_strings}
    assert theirs - {spelling for action in _parser()._actions for spelling in action.option_strings} == set()


def test_flags_abbreviations_and_variables_make_the_job(monkeypatch):
    monkeypatch.setenv("PET_MAX_RESTARTS", "4")
    monkeypatch.setenv("PET_MODULE", "1")
    job = read("--nproc 8 --standalone --set timeouts.compute_s=10 --set env.A=no pkg.train --set x --r --json").job
    assert (job.script.command, job.world_size) == (("-m", "pkg.train", "--set", "x", "--r", "--json"), 8)
    assert (job.max_recoveries, job.timeouts.compute_s, job.timeouts.transfer_s, job.env) == (4, 10, None, {"A": "no"})
    assert read("--max_restarts=0 pkg.train").job.max_recoveries == 0


def test_watch_only_is_a_flag_of_ours_and_a_key():
    lines = (
        "train.py --watch-only",
        "--watch-only train.py",
        "--watch_only train.py",
        "--set script.watch_only=true train.py",
    )
    assert [read(line).job.script.watch_only for line in lines] == [False, True, True, True]


@pytest.mark.parametrize(
    ("flags", "rendezvous", "master_port"),
    [
        ("--node_rank 1 --master_addr a", RendezvousFlags(Address("a", 29500), 1, False, 600), 29500),
        ("--rdzv-endpoint [::1]:5 --rdzv-conf timeout=9", RendezvousFlags(Address("::1", 5), 0, True, 9), 5),
        ("--rdzv-backend c10d --rdzv-endpoint a", RendezvousFlags(Address("a", 29400), None, None, 600), None),
    ],
)
def test_where_the_nodes_meet(flags, rendezvous, master_port):
    request = read(f"--nnodes 2:2 {flags} train.py")
    assert (request.rendezvous, request.job.script.master_port) == (rendezvous, master_port)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--nnodes 1:4 train.py", "--nnodes"),
        ("--rdzv-backend etcd train.py", "--rdzv-backend"),
        ("--rdzv-conf store_type=file train.py", "store_type"),
        ("--virtual_local_rank train.py", "--virtual-local-rank"),
        ("--numa-binding node train.py", "--numa-binding"),
        ("--nproc-per-node 0 train.py", "--nproc-per-node"),
        ("--nproc-per-node 20000 train.py", "limit is 16,384"),
        ("--node-rank 2 --nnodes 2 train.py", "--node-rank"),
        ("--tee 4 train.py", "--tee"),
        ("--signals-to-handle SIGKILL train.py", "--signals-to-handle"),
        ("--bogus train.py", "--bogus"),
        ("-m --no-python train.py", "not both"),
        ("trian.py", "no file trian.py"),
        ("--no-python no-such-program", "no program"),
        ("--set timeouts.compute=1 train.py", "Did you mean 'compute_s'"),
        ("--set timeouts train.py", "KEY=VALUE"),
        ("--set name.first=1 train.py", "--set name.first"),
        ("", "SCRIPT"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, named):
    with pytest.raises(BadInput, match=named):
        read(line)


def test_set_overrides_a_job_file_of_either_kind_in_any_letter_case(tmp_path):
    (path := tmp_path / "job.yaml").write_text("steps: 1\nworkload: {python: a.py:A}\nPipeline: {ranks: 2}")
    job = read_job(path, ["pipeline.Ranks=4", "workload.args.lr=3e-4", "trace.steps=[1]"])
    assert (job.pipeline.ranks, job.workload.args, job.trace.steps) == (4, {"lr": 3e-4}, (1,))
    path.write_text("Script: {command: train.py --name 'two words'}")
    job = read_job(path, ["script.nodes=2"])
    assert (job.script.command, job.world_size) == (("train.py", "--name", "two words"), 2)
