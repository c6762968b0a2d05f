#!/usr/bin/env python3
"""Times Tenure and its peers in turn on one driver, host array in to host array out, and checks every answer.

`benches/peers` installs what it needs. VK_ICD_FILENAMES selects the driver, and TENURE the binary.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "target" / "workloads"
TENURE = os.environ.get("TENURE", ROOT / "target" / "release" / "tenure")
TIME_PEER = [sys.executable, ROOT / "reference" / "time_peer.py"]
WORKLOADS = ["resnet18", "resnet50", "inception:16", "mobilenet_v2", "vgg16", "vit_small"]
PORTABLE_PEERS = ["ncnn-vulkan", "ort-webgpu"]
SGD = ["--loss", "cross-entropy", "--optimizer", "sgd", "--momentum", "0.9"]
TOLERANCE = 1e-4


def execute(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([str(word) for word in command], check=False, capture_output=True, text=True)


def last_json(text: str) -> dict[str, Any]:
    """A peer may crash on its way out, after it has printed its figures."""
    return next((json.loads(line) for line in reversed(text.splitlines()) if line.startswith("{")), {})


def median_ms(*command: object) -> float:
    result = execute(*command)
    result.check_returncode()
    return float(last_json(result.stdout)["median_ms"])


@dataclass
class Runtime:
    name: str
    command: list[object]
    error: float = float("nan")
    peak_bytes: int = 0
    samples: list[dict[str, Any]] = field(default_factory=list)

    def warm_up(self) -> None:
        """Fills the driver's cache, and counts the memory where the meter knows the driver."""
        is_metered = "VK_ICD_FILENAMES" in os.environ and not self.name.startswith("torch")
        result = execute(*([ROOT / "reference" / "gpu-meter"] if is_metered else []), *self.command)
        self.peak_bytes = last_json(result.stderr).get("peak_bytes", 0)
        self.error = last_json(result.stdout).get("error", self.error)

    def is_right(self) -> bool:
        return isinstance(self.error, float) and self.error <= TOLERANCE

    def median(self, key: str) -> float:
        return float(statistics.median(sample[key] for sample in self.samples))

    def __str__(self) -> str:
        if not self.is_right():
            return f"  {self.name:12} no right answer (error {self.error})"
        memory = f"{self.peak_bytes / 2**20:6.0f} MiB" if self.peak_bytes else " " * 10
        times = f"{self.median('median_ms'):8.1f} ms  first result {self.median('first_result_s'):5.2f} s"
        return f"  {self.name:12}{times}  {memory}  error {self.error:.1e}"


def own_runtime(name: str, batch: int, options: list[str], folder: Path) -> Runtime:
    rows = np.arange(batch) % 2
    x, expected = (np.load(MODELS / f"{name}.{kind}.npy")[rows] for kind in ("input", "output"))
    np.save(folder / "input.npy", x)
    arguments = [MODELS / f"{name}.onnx", folder / "input.npy", *options]
    execute(TENURE, "run", *arguments, "-o", folder).check_returncode()
    error = float(np.linalg.norm(np.load(folder / "output.npy") - expected) / np.linalg.norm(expected))
    if not error <= TOLERANCE:
        sys.exit(f"Tenure's answer for {name} has an error of {error}")
    return Runtime("tenure", [TENURE, "bench", *arguments, "--runs", 7, "--json"], error)


def compare(name: str, batch: int, peers: list[str], options: list[str], rounds: int) -> None:
    if not (MODELS / f"{name}.onnx").exists():
        subprocess.run([sys.executable, ROOT / "reference" / "export_models.py", MODELS, name], check=True)
    with tempfile.TemporaryDirectory() as folder:
        own = own_runtime(name, batch, options, Path(folder))
        runtimes = [own, *(Runtime(peer, [*TIME_PEER, peer, MODELS, name, batch]) for peer in peers)]
        for runtime in runtimes:
            runtime.warm_up()
        right = [runtime for runtime in runtimes if runtime.is_right()]
        # Taking turns spreads a busy spell of the machine over all runtimes.
        for runtime in right * rounds:
            runtime.samples.append(last_json(execute(*runtime.command).stdout))
    ratios = (f"{peer.median('median_ms') / own.median('median_ms'):.2f} times {peer.name}" for peer in right[1:])
    print(f"{name}, batch {batch}: {', '.join(ratios)}", *runtimes, sep="\n", flush=True)


def compare_training(name: str, batch: int, with_torch: bool, options: list[str], rounds: int) -> None:
    inference: list[object] = [TENURE, "bench", name, "--batch", batch, *options, "--runs", 3, "--json"]
    commands = {"step": [*inference, *SGD], "inference": inference}
    if with_torch:
        commands["PyTorch's step"] = [*TIME_PEER, "torch-cuda-step", MODELS, name, batch]
    samples = [{job: median_ms(*command) for job, command in commands.items()} for _ in range(rounds)]
    step, *others = (statistics.median(sample[job] for sample in samples) for job in commands)
    ratios = (f"{step / time:.2f} times {job} ({time:.0f} ms)" for job, time in zip(list(commands)[1:], others))
    print(f"{name}, batch {batch}: a training step takes {step:.0f} ms, {', '.join(ratios)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="NAME[:BATCH]", help="by default the table, and training")
    parser.add_argument("--peer", action="append", choices=[*PORTABLE_PEERS, "ort-cpu", "torch-cuda", "torch-cpu"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tune", action="store_true", help="run Tenure with --tune")
    args = parser.parse_args()
    has_cuda, options = shutil.which("nvidia-smi") is not None, ["--tune"] * args.tune
    peers = args.peer or PORTABLE_PEERS + ["torch-cuda"] * has_cuda
    for workload in args.workloads or WORKLOADS + ["resnet50:32"] * has_cuda:
        name, _, batch = workload.partition(":")
        compare(name, int(batch or 1), peers, options, args.rounds)
    if not args.workloads:
        compare_training("resnet18", 8, False, options, args.rounds)
        if has_cuda:
            compare_training("resnet50", 32, True, options, args.rounds)


if __name__ == "__main__":
    main()
