"""A script that never saves goes on from its kept state, to the bits of an undisturbed run under torchrun."""

import json
import re
import signal
from contextlib import ExitStack

import pytest

from tests.support.harness import wait_until
from tests.support.kept_scripts import KeptScripts
from tests.support.processes import free_port

pytestmark = pytest.mark.processes
full = pytest.mark.full


@pytest.fixture
def scripts(tmp_path):
    return KeptScripts(tmp_path)


@pytest.mark.full
def test_a_hand_written_loop_outlasts_a_killed_rank_and_a_preemption(scripts):
    faults = {4: "kill", 9: "wait"}
    with scripts.start("ddp", "--max-restarts=1", faults=faults) as process:
        wait_until((scripts.folder / "fault-9").exists, 120)
        process.send_signal(signal.SIGTERM)
        preempted = scripts.finish(process)
    (kept,) = scripts.on_disk()
    assert preempted.record["state"] == "stopped"
    assert f"is in {kept}, and the same command goes on from it" in preempted.record["reason"]

    finished = scripts.launch("ddp")
    assert re.search("The script goes on after step [78]", finished.output)  # Rank 0 may not have saved step 8 yet.
    assert finished.weights == scripts.undisturbed("ddp") != []
    assert (scripts.steps_begun_again(rank=1)[0] in (3, 4), scripts.on_disk()) == (True, [])


@full
def test_a_trainer_that_never_saves_goes_on_after_a_restart(tmp_path):
    scripts = KeptScripts(tmp_path, STEPS="6")
    launched = scripts.launch("trainer", "--keep-state", "--max-restarts=1", faults={4: "raise"})
    assert launched.weights == scripts.undisturbed("trainer") != []
    assert scripts.steps_begun_again(rank=1) in ([3], [4])
    assert (launched.record["warnings"], list(tmp_path.glob("output/*"))) == ([], [])


@full
def test_a_job_that_fails_for_good_leaves_its_state_to_the_same_command(scripts):
    failed = scripts.launch("ddp", faults={8: "raise"})
    assert f"The state of step 7 is in {scripts.on_disk()[0]}, and the same command" in failed.record["reason"]
    assert scripts.launch("ddp").weights == scripts.undisturbed("ddp") != []
    assert (scripts.steps_begun_again(rank=1), scripts.on_disk()) == ([8], [])


# An epoch has five steps, and only a Trainer takes a snapshot after its last.
FIRST_STEPS = {"trainer": [4, 6, 9], "lightning": [4, 5, 9], "ddp": [4, 5, 9], "fsdp": [4, 5, 9]}
ACCUMULATING = json.dumps({"gradient_accumulation_steps": 2, "eval_strategy": "epoch"})


@full
@pytest.mark.parametrize(
    ("script", "environment"),
    [
        ("trainer", {}),
        ("trainer", {"WORKERS": "1", "OPTIONS": ACCUMULATING}),
        ("lightning", {}),
        ("lightning", {"WORKERS": "2"}),
        ("fsdp", {}),
        ("ddp", {"WORKERS": "2"}),
    ],
)
def test_restarts_lose_no_step_and_no_bit(tmp_path, script, environment):
    scripts = KeptScripts(tmp_path, **environment)
    launched = scripts.launch(script, "--keep-state", "--max-restarts=3", faults={4: "raise", 6: "raise", 9: "raise"})
    assert launched.weights == scripts.undisturbed(script) != []
    assert scripts.steps_begun_again(rank=1) == FIRST_STEPS[script]
    assert (launched.record["warnings"], launched.record["step"]) == ([], 14)
    assert list(tmp_path.glob("output/*")) == []


@full
@pytest.mark.parametrize("workers", ["0", "2"])
def test_lightning_on_one_rank_draws_the_order_of_its_epoch_again(tmp_path, workers):
    scripts = KeptScripts(tmp_path, WORKERS=workers, STEPS="25")
    launched = scripts.launch(
        "lightning", "--keep-state", "--max-restarts=3", ranks=1, faults={4: "kill", 14: "kill", 17: "kill"}
    )
    assert launched.weights == scripts.undisturbed("lightning", ranks=1) != []
    assert scripts.steps_begun_again() == [4, 14, 17]


@full
def test_a_step_that_comes_out_differently_is_told_of(scripts):
    """The Trainer restores the random generators only after it has fetched the first batch."""
    launched = scripts.launch("trainer", "--keep-state", "--max-restarts=1", faults={4: "raise"}, NOISY="1", EVERY="2")
    (warning,) = launched.record["warnings"]
    assert warning.startswith("Step 3 has come out differently than before the restart")
    assert "the data set or the collator draws random numbers" in warning


@full
def test_a_script_whose_settings_have_changed_begins_anew_and_leaves_the_state_alone(scripts):
    scripts.launch("ddp", faults={4: "raise"})
    (kept,) = scripts.on_disk()
    other = scripts.launch("ddp", LR="0.02")
    assert other.record["warnings"] == [
        f"The state that is kept in {kept} is not used, because the script differs in its optimizer.lr."
    ]
    assert (scripts.steps_begun_again(), scripts.on_disk()) == ([1], [kept])


@full
def test_state_that_was_cut_short_is_not_used(scripts):
    scripts.launch("ddp", faults={4: "raise"})
    (scripts.on_disk()[0] / "rank-1.optimizer.pt").write_bytes(b"")
    again = scripts.launch("ddp")
    assert "the files of rank 1 are missing or damaged" in again.record["warnings"][0]
    assert (scripts.steps_begun_again(), again.record["state"]) == ([1], "succeeded")


@full
@pytest.mark.parametrize("script", ["fsdp", "trainer", "lightning"])
def test_another_number_of_ranks_trains_on(tmp_path, script):
    scripts = KeptScripts(tmp_path, ROWS="24")
    scripts.launch(script, "--keep-state", faults={4: "raise"})
    resized = scripts.launch(script, "--keep-state", ranks=3)
    assert (resized.record["state"], scripts.steps_begun_again(rank=1)) == ("succeeded", [4])
    assert "was kept by 2 ranks, and goes on with 3" in resized.output


@full
@pytest.mark.parametrize(("script", "ranks"), [("ddp", 3), ("fsdp", 3), ("fsdp", 1)])
def test_another_number_of_ranks_gets_the_same_weights_and_optimizer_state(tmp_path, script, ranks):
    scripts = KeptScripts(tmp_path, STEPS="3")
    scripts.launch(script, faults={4: "raise"}, STEPS="9")
    assert scripts.launch(script, ranks=ranks).weights == scripts.undisturbed(script) != []


@full
def test_without_the_flag_a_trainer_is_said_to_begin_again(scripts):
    launched = scripts.launch("trainer", "--max-restarts=1", faults={9: "kill"})
    (incident,) = launched.record["incidents"]
    assert incident["steps_lost"] == 8
    assert (
        "begun again from step 1. 8 finished steps are done again. To avoid that, give --keep-state" in launched.output
    )


@pytest.fixture
def start_node(scripts):
    """Start a node with one rank. The first to be started hosts the rendezvous."""
    port = free_port()
    started = []

    def start(script, nodes, **options):
        flags = [f"--nnodes={nodes}", "--keep-state", "--max-restarts=1", "--rdzv-backend=c10d"]
        flags += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={int(not started)},last_call_timeout=600"]
        started.append(nodes_running.enter_context(scripts.start(script, *flags, ranks=1, **options)))
        return started[-1]

    with ExitStack() as nodes_running:
        yield start


@full
@pytest.mark.parametrize("script", ["fsdp", "trainer"])
def test_a_new_node_goes_on_from_the_copy_of_a_lost_one(scripts, start_node, script):
    first, second = (start_node(script, 2, faults={8: "wait"}) for _ in range(2))
    wait_until((scripts.folder / "fault-8").exists, 120)
    second.kill()
    start_node(script, 2, faults={8: "wait"})
    assert scripts.finish(first).weights == scripts.undisturbed(script) != []
    assert scripts.steps_begun_again(rank=1) in ([7], [8])


@full
@pytest.mark.parametrize("ending", ["all preempted", "too few left", "the first lost"])
def test_the_state_of_three_nodes_outlasts_their_launch(scripts, start_node, ending):
    first, *others = (start_node("fsdp", "2:3", faults={8: "wait"}, ROWS="24") for _ in range(3))
    wait_until((scripts.folder / "fault-8").exists, 120)
    if ending == "the first lost":
        first.kill()
    else:
        for node in others:
            node.terminate()
        if ending == "all preempted":
            first.terminate()
    for node in (first, *others):
        scripts.finish(node)
    again = scripts.launch("fsdp", ranks=3, ROWS="24")
    assert (again.record["state"], scripts.on_disk()) == ("succeeded", [])
    assert scripts.steps_begun_again(rank=2) in ([7], [8])


@full
def test_a_node_that_leaves_hands_its_shards_to_those_that_stay(scripts, start_node):
    first, _, last = (start_node("fsdp", "2:3", faults={8: "wait"}, ROWS="24") for _ in range(3))
    wait_until((scripts.folder / "fault-8").exists, 120)
    last.terminate()
    finished = scripts.finish(first)
    assert (finished.record["state"], scripts.on_disk()) == ("succeeded", [])
    assert re.search("The state of step [67] was kept by 3 ranks, and goes on with 2", finished.output)


@full
def test_ranks_that_a_launcher_below_has_started_are_kept_too(scripts):
    inner = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launched = scripts.launch("trainer", "--keep-state", "--max-restarts=1", *inner, ranks=1, faults={8: "raise"})
    assert launched.weights == scripts.undisturbed("trainer") != []
    assert scripts.steps_begun_again(rank=1) in ([7], [8])
