import numpy as np
import pytest
from harness import MIB, exported, relative_error, tenure

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("resnet50", "resnet101", "fpn_p3", "vit_small")]


@pytest.mark.exported
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "inception", *SLOW])
def test_an_exported_workload_matches_pytorch(name, tmp_path):
    model = exported(name)
    tenure("run", model, model.with_suffix(".input.npy"), "-o", tmp_path)
    error = relative_error(np.load(tmp_path / "output.npy"), np.load(model.with_suffix(".output.npy")))
    print(f"{name}: {error:.1e}")
    assert error < 1e-4


def test_the_kernels_for_gpus_match_pytorch(tmp_path):
    model = exported("resnet18")
    tenure("run", model, model.with_suffix(".input.npy"), "-o", tmp_path, "--target", "portable")
    assert relative_error(np.load(tmp_path / "output.npy"), np.load(model.with_suffix(".output.npy"))) < 1e-4


@pytest.mark.parametrize(
    ("name", "batch", "limit"), [("mobilenet_v2", 1, 6.5), ("resnet50", 1, 5.7), ("resnet50", 32, 182)]
)
def test_the_arena_is_near_its_bound_and_holds_no_gradient(name, batch, limit):
    plan = tenure("plan", exported(name), "--batch", batch)
    assert plan["arena_bytes"] <= min(limit * MIB, 1.02 * plan["lower_bound_bytes"])
    assert {tensor["role"] for tensor in plan["tensors"]} == {"input", "activation", "output"}
