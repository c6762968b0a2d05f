#!/usr/bin/env python3
"""Times Tenure and its peers in turn on one driver, host array in to host array out, and prints the ratios.

It needs reference/requirements.txt. VK_ICD_FILENAMES selects the driver, and TENURE the binary.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "target" / "workloads"
TENURE = os.environ.get("TENURE", ROOT / "target" / "release" / "tenure")


def median_ms(*command: object) -> float:
    output = subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stdout
    return float(json.loads(output.splitlines()[-1])["median_ms"])


def compare(name: str, batch: int, peers: list[str], rounds: int) -> str:
    model = MODELS / f"{name}.onnx"
    if not model.exists():
        subprocess.run([sys.executable, ROOT / "reference" / "export_models.py", MODELS, name], check=True)
    commands: dict[str, list[object]] = {"tenure": [TENURE, "bench", model, "--batch", batch, "--runs", 7, "--json"]}
    commands |= {
        peer: [sys.executable, ROOT / "reference" / "time_peer.py", peer, MODELS, name, batch] for peer in peers
    }
    # Taking turns spreads a busy spell of the machine over all runtimes.
    samples = [{runtime: median_ms(*command) for runtime, command in commands.items()} for _ in range(rounds)]
    times = {runtime: statistics.median(sample[runtime] for sample in samples) for runtime in commands}
    ratios = (f"{peer} {times[peer]:.0f} ms ({times[peer] / times['tenure']:.2f}x)" for peer in peers)
    return f"{name}, batch {batch}: tenure {times['tenure']:.0f} ms, {', '.join(ratios)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["resnet50"], metavar="NAME[:BATCH]")
    parser.add_argument("--peer", action="append", choices=["ncnn-vulkan", "ort-webgpu", "ort-cpu"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for workload in args.workloads:
        name, _, batch = workload.partition(":")
        print(compare(name, int(batch or 1), args.peer or ["ncnn-vulkan"], args.rounds), flush=True)


if __name__ == "__main__":
    main()
