"""torchrun's flags, as `stageward launch` reads them, and `--set`."""

import subprocess
import sys
from dataclasses import replace

import pytest
from torch.distributed.run import get_args_parser

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward.spec.files import read_job
from stageward_cli.launch.completion import completion_script
from stageward_cli.launch.flags import read_flags
from stageward_cli.launch.parser import launch_parser
from stageward_cli.launch.rendezvous import RendezvousFlags
from tests.support.processes import stageward


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


def read(line):
    return read_flags(line.split())


def takes_a_value(parser):
    return {
        spelling.replace("_", "-"): action.nargs != 0
        for action in parser._actions
        for spelling in action.option_strings
    }


def test_every_spelling_of_every_flag_of_torchruns_is_known():
    assert takes_a_value(get_args_parser()).items() - takes_a_value(launch_parser()).items() == set()


def test_a_flag_that_is_left_out_has_torchruns_default():
    """On two nodes, since older torchruns give a fixed port to one node too. The run's id is ours, as the docs say."""
    flags = [action for action in get_args_parser()._actions if action.option_strings and action.nargs != 0]
    defaults = {action.option_strings[-1]: action.default for action in flags if action.default not in (None, [])}
    words = [f"{flag}={value}" for flag, value in defaults.items() if flag != "--rdzv_id"]
    assert "--max_restarts=0" in words
    listing_all = read_flags([*words, "--nnodes=2", "train.py"])
    assert not listing_all.quit_prints_stacks
    assert replace(listing_all, quit_prints_stacks=True) == read("--nnodes=2 train.py")


@pytest.mark.parametrize(
    ("flag", "variable", "setting"),
    [
        ("log-line-prefix-template", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", lambda asked: asked.console.prefix),
        ("shutdown-timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", lambda asked: asked.job.script.shutdown_s),
        ("exit-barrier-timeout", "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT", lambda asked: asked.exit_barrier_s),
    ],
)
def test_a_flag_goes_before_its_pet_variable_and_that_before_the_older_one(monkeypatch, flag, variable, setting):
    monkeypatch.setenv(variable, "1")
    by_older = read("train.py")
    monkeypatch.setenv(f"PET_{flag.upper().replace('-', '_')}", "2")
    requests = [by_older, read("train.py"), read(f"--{flag} 3 train.py")]
    assert [float(setting(request)) for request in requests] == [1, 2, 3]


def test_one_node_takes_a_free_port_unless_it_names_one():
    lines = ["train.py", "--node-rank 1 train.py", "--master-port 5 train.py", "--standalone --master-port 5 train.py"]
    assert [read(line).job.script.master_port for line in lines] == [None, None, 5, None]


def test_a_setting_that_has_no_effect_is_warned_of(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ENABLE_FILE_TIMER", "0")
    assert read("--nnodes 2 --node-rank 1 train.py").warnings == ()
    monkeypatch.setenv("TORCHELASTIC_ENABLE_FILE_TIMER", "1")
    warnings = read("--nnodes 2 --node-rank 1 --rdzv-backend c10d train.py").warnings
    assert [warning.split()[0] for warning in warnings] == ["--node-rank", "TORCHELASTIC_ENABLE_FILE_TIMER"]


@pytest.mark.processes
def test_bash_completes_commands_flags_and_files_with_the_printed_script(tmp_path):
    (tmp_path / "completion").write_text(stageward("launch", "--print_completion", "bash").stdout)

    def completed(line):
        program = f"""
            source completion
            COMP_WORDS=({line}) COMP_CWORD={len(line.split()) - 1}
            $(complete -p stageward | sed 's/.*-F \\([^ ]*\\).*/\\1/')
            echo "${{COMPREPLY[@]}}"
        """
        return subprocess.check_output(["bash", "-c", program], text=True).split()

    assert completed("stageward lau") == ["launch"]
    assert completed("stageward launch --nproc") == ["--nproc-per-node"]
    assert completed("stageward launch --nnodes 2 tr") == ["train.py"]
    assert completed("stageward submit --det") == ["--detach"]


def test_completion_is_refused_for_an_unknown_shell_and_without_its_library(monkeypatch):
    with pytest.raises(BadInput, match="one of bash, zsh"):
        completion_script("dos", {})
    monkeypatch.setitem(sys.modules, "shtab", None)
    with pytest.raises(BadInput, match="'completion' extra"):
        completion_script("bash", {})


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


def test_a_range_of_nodes_needs_c10d_as_under_torchrun():
    elastic = read("--nnodes 2:4 --rdzv-backend c10d --rdzv-conf last_call_timeout=3 train.py")
    assert (elastic.job.script.fewest_nodes, elastic.job.script.nodes, elastic.rendezvous.last_call_s) == (2, 4, 3)
    static = read("--nnodes 2:4 train.py")
    assert (static.job.script.fewest_nodes, "c10d" in static.warnings[0]) == (4, True)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--nnodes 4:1 train.py", "--nnodes"),
        ("--nnodes 2 --set script.min_nodes=3 train.py", "min_nodes"),
        ("--nnodes 0:1 train.py", "--nnodes"),
        ("--rdzv-backend etcd train.py", "--rdzv-backend"),
        ("--rdzv-conf store_type=file train.py", "store_type"),
        ("--virtual_local_rank train.py", "--virtual-local-rank"),
        ("--numa-binding node train.py", "--numa-binding"),
        ("--nproc-per-node 0 train.py", "--nproc-per-node"),
        ("--nproc-per-node 70000 train.py", "limit is 65,536"),
        pytest.param(f"--tee {'9' * 5000}:1 train.py", "--tee", id="a rank of 5,000 digits"),
        ("--node-rank 2 --nnodes 2 train.py", "--node-rank"),
        ("--exit-barrier-timeout=-1 train.py", "--exit-barrier-timeout"),
        ("--exit-barrier-timeout soon train.py", "--exit-barrier-timeout"),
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
