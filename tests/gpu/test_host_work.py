"""What the host does in a steady step. The simulated GPU counts every call exactly; its times mean nothing."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stageward_worker.rank.pipeline.model.gradients import Norms
from tests.gpu.traces import calls, host_notes, profiled
from tests.simulated_gpu.findings import SIMULATED

pytestmark = pytest.mark.skipif(not SIMULATED, reason="these count the simulated driver's calls")

LAYOUTS = {
    "a pipeline with tied weights": (
        2,
        {"schedule": "interleaved", "microbatches": 12, "pipeline": {"layers_per_stage": [2, 2, 2, 2]}},
    ),
    "replicas of split stages": (
        8,
        {
            "pipeline": {"layers_per_stage": [4, 4]},
            "tensor_parallel": {"ranks": 2},
            "data_parallel": {"ranks": 2, "sharding": "allgather", "bucket_mb": 0.001},
        },
    ),
}


def names(events):
    return [event["name"] for event in events]


def work(events):
    return names(event for event in events if event["cat"] in ("kernel", "gpu_memcpy"))


@pytest.mark.parametrize(("ranks", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_steady_step_waits_once_for_the_device_and_once_for_the_other_hosts(jobs, tmp_path, ranks, options):
    result = jobs.run(profiled(tmp_path, step=4), clip_grad_norm=0.5, **options)
    assert (result.incidents, result.record["ranks"]) == ([], ranks)
    for rank in range(ranks):
        events, notes = calls(tmp_path, rank), host_notes(tmp_path, rank)
        assert notes["waits"] == ["gather"]
        assert {event["tid"] for event in events} == {notes["training thread"]}

        # The trace has queries of events too, but those are the allocators' own: the notes would show any of ours.
        (wait,) = [place for place, name in enumerate(names(events)) if "Synchronize" in name]
        before, after = events[:wait], events[wait + 1 :]
        # All that the commit needs was queued before the wait, so the update is the first work to follow it.
        assert any("norm" in name for name in work(before)[-80:])
        assert work(before)[-1] == "Memcpy (Device -> Pinned)"
        assert work(after)[0].startswith("aten::mul")

        # NCCL is asked for errors after that wait, once for each communicator. No call is handed over or polled.
        assert sum(name.startswith("ncclDevKernel") for name in names(before)) >= 8
        assert [event["name"] for event in before if event["cat"] == "nccl"] == []
        assert 0 < Counter(names(after))["poll"] <= 8
        assert "hand-over" not in names(after)


def test_while_shapes_change_each_receive_waits_for_its_word(jobs, tmp_path):
    jobs.run(profiled(tmp_path, step=4, lengths=[[3], [5]]))
    assert Counter(host_notes(tmp_path, 1)["waits"])["_receive_from_host"] >= 4


def test_a_snapshot_goes_to_reused_pinned_memory_on_a_stream_of_its_own_under_the_next_forward(jobs, tmp_path):
    jobs.run(profiled(tmp_path, "ProfiledSnapshots", step=5, adam=True, layers=4), 1, steps=5)
    events = calls(tmp_path, 0)
    assert not any("Pageable" in name or name == "cudaHostAlloc" for name in names(events))
    assert sum("Synchronize" in name for name in names(events)) == 1

    downloads = Counter(event["args"]["stream"] for event in events if event["name"] == "Memcpy (Device -> Pinned)")
    del downloads[0]  # What the commit reads.
    assert list(downloads.values()) == [3 * 14]  # Each weight with its two moments.
    # The first layer waits for its own copy and for its batch, and not for the rest of the snapshot.
    first_kernel = next(place for place, event in enumerate(events) if "index_select" in event["name"])
    waits = [event for event in events[:first_kernel] if event["name"] == "cudaStreamWaitEvent"]
    assert sum(event["args"]["stream"] == 0 for event in waits) == 2


@pytest.mark.parametrize("tensor_ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_autocast_casts_each_weight_once_however_many_microbatches_there_are(jobs, tmp_path, tensor_ranks):
    def casts(microbatches):
        options = {"precision": "bf16", "microbatches": microbatches, "tensor_parallel": {"ranks": tensor_ranks}}
        jobs.run(profiled(tmp_path), 1, steps=3, **options)
        return Counter(names(calls(tmp_path, 0)))["aten::copy_ Float to BFloat16"]

    two, four = casts(2), casts(4)
    for_each_microbatch = (four - two) // 2
    assert two - 2 * for_each_microbatch == 6 * 4 + 2  # The weights and biases of six blocks and the head.


def test_the_hosts_work_for_the_norm_does_not_grow_with_a_gradients_size():
    class Count(TorchDispatchMode):
        tensors = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.tensors += len(tree_leaves(args))
            return function(*args, **kwargs or {})

    def tensors_handled(size):
        gradient = torch.full((size,), 0.1, device="cuda")
        with Count() as count:
            norms = Norms({"weight": gradient})
        torch.cuda.synchronize()
        assert norms.squares() == {"weight": pytest.approx(gradient[0].item() ** 2 * size, rel=1e-9)}
        return count.tensors

    assert tensors_handled(5 << 20) == tensors_handled(5)
