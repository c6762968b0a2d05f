"""The driver's own count of device memory, through reference/gpu-meter."""

import pytest
from harness import MIB, metered


@pytest.mark.parametrize("model", ["inception-regressor", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_memory_is_as_planned_and_the_same_after_1000_runs(model):
    report, after_one = metered("bench", model, "--runs", 1)
    print(report["planned_bytes"], after_one)
    assert report["planned_bytes"] <= after_one["peak_bytes"] <= report["planned_bytes"] + 16 * MIB
    assert metered("bench", model, "--runs", 1000)[1] == after_one
