"""The driver's own count of device memory, through reference/gpu-meter."""

import pytest
from harness import MIB, metered, under_meter


@pytest.mark.parametrize("model", ["inception-regressor", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_memory_is_as_planned_and_the_same_after_1000_runs(model):
    report, after_one = metered("bench", model, "--runs", 1)
    print(report["planned_bytes"], after_one)
    assert report["planned_bytes"] <= after_one["peak_bytes"] <= report["planned_bytes"] + 16 * MIB
    assert metered("bench", model, "--runs", 1000)[1] == after_one


def test_a_device_that_is_too_small_is_an_error():
    result = under_meter("bench", "resnet18", meter=("--cap", 30))
    assert result.returncode == 1 and "out of memory: the plan needs" in result.stderr


@pytest.mark.parametrize("submissions", [3, 60])
def test_a_lost_device_is_an_error(submissions):
    result = under_meter("bench", "inception-regressor", "--runs", 100, meter=("--lose-after", submissions))
    assert result.returncode == 1 and "was lost" in result.stderr
