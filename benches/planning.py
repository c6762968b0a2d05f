#!/usr/bin/env python3
"""Times planning and packing, and an artifact's smallest batch against its largest. It needs release builds of the
binary and of the example `pack`; arguments are packing problems."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from versus_peers import ROOT, TENURE, median_ms


def timed(*command: object) -> tuple[float, subprocess.CompletedProcess[str]]:
    start = time.perf_counter()
    result = subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True)
    return time.perf_counter() - start, result


def main(*problems: str) -> None:
    step = ["resnet101", "--batch", "32", "--loss", "cross-entropy", "--optimizer", "sgd", "--momentum", "0.9"]
    print(f"planning ResNet-101's training step: {sorted(timed(TENURE, 'plan', *step)[0] for _ in range(5))[2]:.2f} s")
    for model in ("resnet18", "resnet50"):
        plain, curve = (timed(TENURE, "plan", model, *step[1:], *more)[0] for more in ([], ["--curve"]))
        print(f"the curve of {model}'s training step: {curve:.0f} s, {curve / plain:.0f} times its plain plan")
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder) / "model.tenure"
        for target in ("portable", "device"):
            timed(TENURE, "compile", "inception-regressor", "--batch", 64, "--target", target, "-o", artifact)
            one, full = (median_ms(TENURE, "bench", artifact, "--batch", n, "--runs", 3, "--json") for n in (1, 64))
            print(f"Inception artifact, {target}: batch 1 {one:.0f} ms, batch 64 {full:.0f} ms (1/{full / one:.0f})")
    for problem in problems:
        seconds, result = timed(ROOT / "target" / "release" / "examples" / "pack", problem)
        print(f"{Path(problem).name}: {result.stderr.strip()}, {seconds:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
