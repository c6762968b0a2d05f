#!/usr/bin/env python3
"""Prints what a call from Python adds to the executor's time. It needs the package, built as the command is."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

import tenure
import torch
from versus_peers import TENURE, median_ms

RUNS = 300


def main() -> None:
    # A full-size photo in, and little to do with it, so that the model's own time does not drown the difference.
    module, x = torch.nn.Sequential(torch.nn.AvgPool2d(1, 16), torch.nn.Flatten()), torch.randn(1, 3, 224, 224)
    model = tenure.compile(module, x)

    def call_ms() -> float:
        start = time.perf_counter()
        model(x)
        return 1e3 * (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        model.save(artifact := Path(folder) / "model.tenure")
        bench = [TENURE, "bench", artifact, "--runs", RUNS, "--json"]
        rounds = [(statistics.median(call_ms() for _ in range(RUNS)), median_ms(*bench)) for _ in range(5)]
    python, rust = (statistics.median(times) for times in zip(*rounds))
    print(f"a call takes {python:.2f} ms from Python and {rust:.2f} ms from Rust: {python - rust:.2f} ms more")


if __name__ == "__main__":
    main()
