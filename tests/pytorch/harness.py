"""Runs the binary that TENURE names, or the one that `scripts/test` builds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from export_models import export
from filelock import FileLock
from torch import nn
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
TENURE = os.environ.get("TENURE", ROOT / "target" / "debug" / "tenure")
TINY = ROOT / "tests" / "data" / "tiny"
MIB = 2**20
# Two ranks on this machine, which meet on a free port of the loopback.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def execute(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False, **options)


def tenure(*arguments):
    result = execute(TENURE, *arguments, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def under_meter(*arguments, meter=()):
    return execute(ROOT / "reference" / "gpu-meter", *meter, TENURE, *arguments, "--json")


def metered(*arguments):
    """The command's report, and the driver's count of its memory."""
    result = under_meter(*arguments)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stderr.splitlines()[-1])
    del counts["submissions"], counts["drains"]
    return json.loads(result.stdout), counts


def exported(name):
    """The workload as ONNX, beside NAME.input.npy and PyTorch's NAME.output.npy."""
    folder = ROOT / "target" / "workloads"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        if not (folder / f"{name}.onnx").exists():
            export(name, WORKLOADS[name], folder)
    return folder / f"{name}.onnx"


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def refusal(*arguments, **options):
    """The message of a command that must fail in an orderly way."""
    result = execute(TENURE, *arguments, **options)
    assert result.returncode == 1 and result.stdout == "", (result.returncode, result.stdout, result.stderr)
    return result.stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def of(function):
    return type("Function", (nn.Module,), {"forward": lambda _, x: function(x)})()
