"""Under SIM_MODEL, kernels and transfers take the times that an H100's rates give when worked out by hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulated_gpu.findings import SIMULATED

pytestmark = [
    pytest.mark.skipif(not SIMULATED, reason="needs tests/simulated_gpu/run"),
    pytest.mark.processes,
    pytest.mark.full,
]

ELEMENTS = 16384**2
EMPTY_KERNEL_S = 1.5e-6
PRODUCT_S = 2 * 16384**3 / 989e12 + EMPTY_KERNEL_S
LINKS = {"nvlink": (8, 450e9, 5e-6), "network": (1, 50e9, 15e-6)}
"""For each: the GPUs of a node, the bytes per second, and the latency."""


@pytest.fixture(scope="module", params=LINKS)
def link(request):
    return LINKS[request.param]


@pytest.fixture(scope="module")
def ranks(link, tmp_path_factory):
    environment = os.environ | {
        "SIM_MODEL": "1",
        "SIM_GPUS": "2",
        "SIM_NODE_GPUS": str(link[0]),
        "GLOO_SOCKET_IFNAME": "lo",
        "STORE": str(tmp_path_factory.mktemp("model") / "store"),
    }
    command = [sys.executable, "-P", Path(__file__).parent / "programs/modelled.py"]
    processes = [subprocess.Popen(command, env=environment | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    try:
        return [json.loads(process.communicate()[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def moving_s(link, size_bytes):
    _, bytes_per_s, latency_s = link
    return latency_s + size_bytes / bytes_per_s


def assert_on_both(ranks, case, expected_s, tolerance=1e-4):
    assert [results[case] for results in ranks] == pytest.approx([expected_s] * 2, rel=tolerance)


def test_products_are_bound_by_the_arithmetic_of_their_type(ranks):
    assert_on_both(ranks, "product", PRODUCT_S)
    assert_on_both(ranks, "mixed product", PRODUCT_S)
    assert_on_both(ranks, "float32 product", 2 * 16384**3 / 67e12 + EMPTY_KERNEL_S)


def test_causal_attention_is_half_of_two_products(ranks):
    assert_on_both(ranks, "attention", 2 * 32 * 8192**2 * 128 / 989e12 + EMPTY_KERNEL_S)


def test_other_kernels_are_bound_by_memory(ranks):
    assert_on_both(ranks, "addition", 12 * ELEMENTS / 3.35e12 + EMPTY_KERNEL_S)
    assert_on_both(ranks, "cast", 6 * ELEMENTS / 3.35e12 + EMPTY_KERNEL_S)


def test_data_moves_at_the_speed_of_the_link(ranks, link):
    assert_on_both(ranks, "transfer", moving_s(link, 1e9))
    assert_on_both(ranks, "all-reduce", moving_s(link, 4 * ELEMENTS))


def test_a_receive_waits_for_its_sender(ranks, link):
    assert_on_both(ranks, "late transfer", 3 * PRODUCT_S + moving_s(link, 1e9))


def test_a_sum_on_another_stream_hides_behind_products(ranks):
    assert_on_both(ranks, "overlap", 3 * PRODUCT_S)


def test_a_sleep_takes_its_cycles(ranks):
    assert_on_both(ranks, "sleep", 0.5)


def test_the_probe_times_the_host_and_the_device_apart(ranks):
    for results in ranks:
        assert results["probed late launch"] == pytest.approx([0.02, PRODUCT_S], rel=0.1)


def test_the_probe_counts_the_idling_after_a_layer_has_waited_for_the_device(ranks):
    for results in ranks:
        assert results["probed wait"] == pytest.approx([PRODUCT_S + 0.02, 2 * PRODUCT_S + 0.02], rel=0.1)


def test_a_full_queue_holds_the_host_back(ranks):
    assert_on_both(ranks, "full queue", (2024 - 1024) * PRODUCT_S, tolerance=0.05)


def test_a_host_waits_for_a_late_one(ranks):
    assert_on_both(ranks, "late host", 1000 * PRODUCT_S, tolerance=0.05)


def test_small_tensors_are_real_and_large_ones_are_zeros(ranks):
    assert [(results["small sum"], results["large sum"]) for results in ranks] == [([0, 3, 6, 9], 0)] * 2
