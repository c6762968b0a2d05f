"""Runs the binary that TENURE names, or the one that `scripts/test` builds."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
from export_models import export
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
TENURE = os.environ.get("TENURE", ROOT / "target" / "debug" / "tenure")
MIB = 2**20


def execute(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)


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
    return json.loads(result.stdout), json.loads(result.stderr.splitlines()[-1])


def exported(name):
    """The workload as ONNX, beside NAME.input.npy and PyTorch's NAME.output.npy."""
    folder = ROOT / "target" / "workloads"
    if not (folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(name, WORKLOADS[name], folder)
    return folder / f"{name}.onnx"


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
