"""A SIMULATION of Llama 3 8B in bf16 on H100s: the host's processor time, the step's time, and what streams are worth.

SIM_GPUS=4 tests/simulated_gpu/run python -m benchmarks.modelled [host] [auto] [step] [receives] [tensor] [data]

The hosts' code is real, and so is its processor time. Kernels and transfers compute nothing, and take the times of the
simulated GPU's model. No figure of this is a measurement of a GPU.
"""

import argparse
import shutil
import time
from pathlib import Path

from benchmarks.harness import ROOT, bench, read_lines
from benchmarks.modelled_steps import WARM_UP_STEPS, read_step
from benchmarks.training import PEER

PLAIN_LOOP = "benchmarks.peer_plain_loop"
RANKS = 4
GPUS_PER_NODE = {"nvlink": 8, "network": 1}
PEER_SCHEDULES = {"1F1B": 1, "Interleaved1F1B": 2, "InterleavedZeroBubble": 2, "ZBVZeroBubble": 2, "DualPipeV": 2}
"""Each with its stages for each rank."""
_AMPLE_MEMORY_MB = 1 << 20


class Simulation:
    """Runs the Llama under each contender, and prints and returns the figures of its step."""

    def __init__(self, runs, options):
        self._runs = runs
        self.options = options
        self._last_step = WARM_UP_STEPS + options.steps
        self.plan = None
        """That of Stageward's last run."""
        self.waited_s = {}
        """How long compute has waited in the last step of the last run, by what for. Only Stageward reports that."""

    def even_cut(self, stages):
        """Return as many blocks for each stage, with the embedding on the first and the head on the last."""
        cut = [(self.options.blocks + stage) // stages for stage in reversed(range(stages))]
        cut[0] += 1
        cut[-1] += 1
        return cut

    def stageward(self, title, pipeline, gpus_per_node=None, **keys):
        """The job is ended from outside, since its last step would write 100 GB of zeros."""
        log = self._runs.scratch()
        job = self._job(log, pipeline) | keys | {"steps": 10**6, "env": self._environment(gpus_per_node)}
        client = self._runs.client
        job_id = self._runs.submit(job | {"max_recoveries": 0, "timeouts": {"transfer_s": 600, "node_s": 600}})
        record = client.job(job_id)
        while len(read_lines(Path(record["output"], "metrics.jsonl"))) <= self._last_step:
            time.sleep(0.5)
            record = client.job(job_id)
            assert record["state"] != "failed", record["reason"]
        client.delete(job_id, force=True)
        self.plan = record["plan"]
        return self._report(title, log, read_lines(Path(record["output"], "metrics.jsonl")))

    def peer(self, title, module, ranks, stages, **environment):
        log = self._runs.scratch()
        job = self._job(log, {"ranks": ranks, "layers_per_stage": self.even_cut(stages)})
        environment |= self._environment()
        return self._report(title, log, self._runs.peer(module, job, ranks, **environment))

    def _job(self, log, pipeline):
        options = self.options
        args = {"log": str(log), "blocks": options.blocks, "length": options.length}
        return {
            "steps": self._last_step + 1,  # A step's last kernels are logged with the next.
            "device": "cuda",
            "precision": "bf16",
            "workload": {"python": f"{ROOT}/benchmarks/llama.py:Llama", "args": args},
            "pipeline": {"ranks": RANKS, "microbatches": options.microbatches} | pipeline,
        }

    def _environment(self, gpus_per_node=None):
        return {
            "SIM_MODEL": "1",
            "SIM_NODE_GPUS": str(gpus_per_node or GPUS_PER_NODE[self.options.link]),
            "SIM_MEMORY_MB": str(_AMPLE_MEMORY_MB),
            "SIM_DRIVER_LOCK": "0",
            "SIM_SPIN": "0",
        }

    def _report(self, title, log, metrics):
        step = read_step(log, self._last_step)
        shutil.rmtree(log)
        print(
            f"  {title}: step {step.seconds * 1e3:.1f} ms, all devices idle {step.idle_s / step.seconds:.2%}, "
            f"compute beside NCCL {step.beside_nccl_s / step.seconds:.0%}, hosts {step.processor_s * 1e3:.0f} ms, "
            f"{step.launches:.0f} launches, peak {metrics[-1]['peak_memory_mb'] / 1024:.1f} GiB",
            flush=True,
        )
        self.waited_s = metrics[-1].get("waited_s", {})
        if self.waited_s:
            waits = [f"{kind} {time_s * 1e3:.1f}" for kind, time_s in self.waited_s.items() if time_s]
            print(f"    compute waits for {', '.join(waits)} ms", flush=True)
        for rank, times_s in enumerate(step.kernels_s if self.options.kernels else ()):
            longest = ", ".join(f"{name} {time_s * 1e3:.1f}" for name, time_s in times_s.most_common(12))
            print(f"    rank {rank} works for {times_s.total() * 1e3:.1f} ms: {longest}".replace("aten::", ""))
        return step


def one_f_one_b(simulation, ranks=RANKS):
    return {"ranks": ranks, "schedule": "1f1b", "layers_per_stage": simulation.even_cut(ranks)}


def host(simulation):
    """The processor time of the threads that launch kernels, summed over the ranks."""
    ours_s = simulation.stageward("Stageward, 1f1b", one_f_one_b(simulation)).processor_s
    peer_s = simulation.peer("the peer, 1F1B", PEER, RANKS, RANKS).processor_s
    plain_s = simulation.peer("a plain loop", PLAIN_LOOP, 1, 1).processor_s
    print(
        f"The hosts' time is {ours_s / peer_s:.3f} of the peer's. On top of a plain loop's, it is "
        f"{(ours_s - plain_s) * 1e3:.0f} ms against {(peer_s - plain_s) * 1e3:.0f} ms."
    )


def auto(simulation):
    """Stageward's own choice of plan, against its prediction."""
    ours_s = simulation.stageward("Stageward, auto", {}).seconds
    plan = simulation.plan
    error = plan["predicted_step_s"] / ours_s - 1
    print(f"The plan has {plan['layers_per_stage']} on {plan['rank_of_stage']}. Its prediction is off by {error:+.1%}.")
    return ours_s


def step(simulation):
    """That, against each of the peer's schedules."""
    ours_s = auto(simulation)
    theirs_s = {
        name: simulation.peer(f"the peer, {name}", PEER, RANKS, RANKS * chunks, PEER_SCHEDULE=name).seconds
        for name, chunks in PEER_SCHEDULES.items()
    }
    best = min(theirs_s, key=theirs_s.get)
    print(f"The modelled step takes {ours_s / theirs_s[best]:.3f} of the peer's best, which is {best}.")


def print_worth(choice, saved_s, step_s):
    print(f"{choice} saves {saved_s * 1e3:.1f} ms, or {saved_s / step_s:.1%} of the step with the defaults.")


def receives(simulation):
    def step_s(policy):
        return simulation.stageward(f"streams: {policy}", one_f_one_b(simulation) | {"streams": policy}).seconds

    default_s = step_s("overlap")
    print_worth("Receiving on a side stream", step_s("recv_on_default") - default_s, default_s)
    print_worth("Receiving and sending on side streams", step_s("default") - default_s, default_s)


def tensor(simulation):
    """Two stages, each split over a pair of GPUs that always have NVLink."""
    gpus_per_node = max(2, GPUS_PER_NODE[simulation.options.link])

    def step_s(**choice):
        split = {"ranks": 2} | choice
        pipeline = one_f_one_b(simulation, 2)
        return simulation.stageward(f"tensor_parallel: {split}", pipeline, gpus_per_node, tensor_parallel=split).seconds

    default_s = step_s()
    print_worth("The all-reduce on the compute stream", step_s(backward_stream="side") - default_s, default_s)
    print_worth("Sending only a slice", step_s(partial_send=False) - default_s, default_s)


def data(simulation):
    """Two replicas of two stages. One key overlaps both gradients and parameters, so the waits tell the two apart."""

    def step_s(**choice):
        replicas = {"ranks": 2} | choice
        pipeline = one_f_one_b(simulation, 2)
        return simulation.stageward(f"data_parallel: {replicas}", pipeline, data_parallel=replicas).seconds

    default_s = step_s()
    print_worth("Summing gradients under the backward", step_s(overlap=False) - default_s, default_s)
    sharded_s = step_s(sharding="allgather")
    overlapped_wait_s = simulation.waited_s["parameters"]
    print_worth("With allgather, overlapping both", step_s(sharding="allgather", overlap=False) - sharded_s, sharded_s)
    saved_s = simulation.waited_s["parameters"] - overlapped_wait_s
    print_worth("Of that, syncing parameters under the next forward", saved_s, sharded_s)


PARTS = {part.__name__: part for part in (host, auto, step, receives, tensor, data)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--link", choices=GPUS_PER_NODE, default="nvlink", help="the network has 400 Gbit/s a GPU")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--length", type=int, default=2048, help="the tokens of a micro-batch")
    parser.add_argument("--microbatches", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="how many are measured")
    parser.add_argument("--kernels", action="store_true", help="list each rank's longest kinds of kernel")
    options = parser.parse_args()
    print(f"A simulation of {RANKS} H100s over {options.link}, and no measurement of a GPU.", flush=True)
    with bench(RANKS) as runs:
        for name in options.parts:
            PARTS[name](Simulation(runs, options))
