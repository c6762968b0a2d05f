"""Whole scripts with the one line added, on a driver that has no more memory than their budgets."""

import json
import sys

import pytest
import torch
from harness import MIB, ROOT, TORCHRUN, execute, relative_error

# In MiB, for each module of the script.
BUDGETS = {
    "recipe": 40,
    "gan": 32,
    "wgan_gp": 32,
    "lstm": 8,
    "transformers_trainer": 16,
    "lightning": 40,
    "two_ranks": 40,
}
QUICK = ("recipe",)
MODULES = {"gan": 2, "wgan_gp": 2}
# What wgpu and the driver take besides.
OWN = 16
SCRIPTS = ROOT / "tests" / "pytorch" / "scripts.py"


def run(name, budget, out):
    command = [sys.executable, SCRIPTS, name, budget, out]
    if budget != "eager":
        command = [ROOT / "reference" / "gpu-meter", "--cap", BUDGETS[name] * MODULES.get(name, 1) + OWN, *command]
    if name == "two_ranks":
        command = ["env", "GLOO_SOCKET_IFNAME=lo", *TORCHRUN, "--no-python", *command]
    return execute(*command)


def weights_after(name, budget, folder):
    """Of each rank, as one vector, and what the meter has counted."""
    done = run(name, budget, folder / str(budget))
    assert done.returncode == 0, done.stderr[-3000:]
    saved = [torch.load(it) for it in sorted(folder.glob(f"{budget}?"))]
    counts = [json.loads(it) for it in done.stderr.splitlines() if it.startswith('{"peak_bytes"')]
    return [torch.cat([it.flatten() for it in weights.values() if it.is_floating_point()]) for weights in saved], counts


@pytest.mark.parametrize("name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in BUDGETS])
def test_it_ends_with_eager_pytorchs_weights(name, tmp_path):
    (expected, _), (got, counts) = (weights_after(name, it, tmp_path) for it in ("eager", BUDGETS[name] * MIB))
    errors = [relative_error(*pair) for pair in zip(got, expected, strict=True)]
    print(f"\n{name}: error {max(errors):.1e}, peak {max(it['peak_bytes'] for it in counts) / MIB:.1f} MiB")
    assert len(errors) == len(counts) == 1 + (name == "two_ranks") and max(errors) < 1e-4
    assert all(it["submissions"] > 0 for it in counts)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUDGETS)
def test_without_a_budget_it_runs_out_of_memory_there(name, tmp_path):
    assert "OutOfMemoryError" in run(name, "none", tmp_path / "out").stderr
