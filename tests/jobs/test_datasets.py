"""`dataset()` in place of `microbatch`, and training in epochs."""

import psutil
import pytest
import torch
from safetensors.torch import load_file

from stageward_worker.offline.export import export_checkpoint
from tests.support import dataset_models
from tests.support.harness import assert_close, assert_same_bits, model, wait_until

EPOCHS = {"steps": None, "epochs": 2}


def workload(name="Sequences", **args):
    return {"python": f"{dataset_models.__file__}:{name}", "args": args}


def test_epochs_equal_a_plain_loop_and_a_workloads_metrics_are_its_means(jobs):
    source = dataset_models.Sequences()
    chain = torch.nn.Sequential(*map(source.layer, range(4)))
    optimizer, means = source.optimizer(dict(chain.named_parameters())), []
    for numbers in torch.arange(37).repeat(2).split(12):
        inputs, target = source.collate([source.rows[int(number)] for number in numbers])
        total, count, _ = source.loss(chain(inputs), target)
        (total / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        means.append(numbers.float().mean().item())
    replicas = {"microbatches": 2, "data_parallel": {"ranks": 2}}
    result = jobs.run(workload(shuffle=False), eval={"every_steps": 100}, **replicas, **EPOCHS)
    assert_close(result.weights, chain.state_dict())
    assert [line["example"] for line in result.metrics] == pytest.approx(means)
    assert (result.metrics[-1]["eval_example"], result.record["steps"], result.record["learning_rate"]) == (2, 7, 0.1)


def test_the_place_and_the_noise_are_kept_across_a_kill_and_other_replicas(jobs, tmp_path):
    noisy = workload(noise=0.1, folder=str(tmp_path))
    calm = jobs.run(noisy, checkpoint={"every_steps": 2, "keep": 9}, **EPOCHS)
    assert sum(line["tokens"] for line in calm.metrics) == 2 * 4 * sum(1 + index % 3 for index in range(37))
    assert_same_bits(jobs.run_through_a_kill(noisy, **EPOCHS).weights, calm.weights)
    replicas = {"microbatches": 1, "data_parallel": {"ranks": 3}}
    second = calm.output / "checkpoints/step-00000002"
    resumed = jobs.resume(second, 2, workload(noise=0.1, batch_size=4, num_workers=0), 1, **replicas, **EPOCHS)
    assert_close(resumed.weights, calm.weights)
    readers = [int(path.name.partition("-")[2]) for path in tmp_path.glob("reader-*")]
    assert len(readers) > 4
    wait_until(lambda: not any(map(psutil.pid_exists, readers)))

    export_checkpoint(calm.output, tmp_path / "exported", merge=False)
    assert_same_bits(load_file(tmp_path / "exported/model.safetensors"), calm.weights)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (workload("Streamed"), "should return a map-style dataset"),
        (workload("Counting"), "keep no state in collate"),
        (workload(count=0), "has no examples"),
        (workload(batch_size=0), "batch_size should be a whole number"),
        (model("Mlp"), "only a workload with dataset()"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_dealt_out_is_refused(jobs, source, cause):
    assert cause in jobs.run(source, **EPOCHS).refusal
