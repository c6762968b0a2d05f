#!/usr/bin/env python3
"""Prints what a call from Python adds to the executor's time. It needs the package, built as the command is."""

from __future__ import annotations

import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tenure
import torch
import torchvision
from tenure._native import Runner
from versus_peers import TENURE, median_ms

RUNS = 300
RESNET_RUNS = 25


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def compare_with_rust() -> None:
    # A full-size photo in, and little to do with it, so that the model's own time does not drown the difference.
    module, x = torch.nn.Sequential(torch.nn.AvgPool2d(1, 16), torch.nn.Flatten()), torch.randn(1, 3, 224, 224)
    model = tenure.compile(module, x)

    def call_ms() -> float:
        return statistics.median(milliseconds(lambda: model(x)) for _ in range(RUNS))

    with tempfile.TemporaryDirectory() as folder:
        model.save(artifact := Path(folder) / "model.tenure")
        rounds = [(call_ms(), median_ms(TENURE, "bench", artifact, "--runs", RUNS, "--json")) for _ in range(5)]
    python, rust = (statistics.median(times) for times in zip(*rounds))
    print(f"a call takes {python:.2f} ms from Python and {rust:.2f} ms from Rust: {python - rust:.2f} ms more")


def around_the_runs(calls: dict[str, Callable[[], Any]]) -> list[float]:
    """The time of all that each call does outside the executor's run, whose own time varies by more than that.

    The calls take turns, so that a busy machine slows them alike.
    """
    runs: list[float] = []
    moved: list[str] = []
    run, read, write = Runner.run, Runner.read, Runner.write

    def timed_run(*arguments: Any) -> None:
        runs.append(milliseconds(lambda: run(*arguments)))

    def counted_read(runner: Runner, tensor: str) -> Any:
        moved.append(tensor)
        return read(runner, tensor)

    def counted_write(runner: Runner, values: Any) -> None:
        moved.extend(tensor for tensor, _ in values)
        write(runner, values)

    def measure(call: Callable[[], Any]) -> tuple[float, float, int]:
        moved.clear()
        whole = milliseconds(call)
        return whole - runs[-1], runs[-1], len(moved)

    with patch.multiple(Runner, run=timed_run, read=counted_read, write=counted_write):
        rounds = [[measure(call) for call in calls.values()] for _ in range(RESNET_RUNS)]
    medians = []
    for name, measures in zip(calls, zip(*rounds)):
        around, inner, counts = zip(*measures)
        medians.append(statistics.median(around))
        print(f"{name}: {medians[-1]:.2f} ms around a run of {statistics.median(inner):.0f} ms; {sum(counts)} moved")
    return medians


def main() -> None:
    compare_with_rust()
    module, x, labels = torchvision.models.resnet50(), torch.randn(1, 3, 224, 224), torch.tensor([0])
    model = tenure.compile(module, x)
    # An artifact has no module to check.
    loaded = pickle.loads(pickle.dumps(model))
    unchecked, checked = around_the_runs(
        {"ResNet-50 from an artifact": lambda: loaded(x), "ResNet-50 from its module": lambda: model(x)}
    )
    print(f"the checks add {checked - unchecked:.2f} ms")
    optimizer = torch.optim.AdamW(module.parameters())
    trainer = tenure.Trainer(module, (x, labels), loss=torch.nn.CrossEntropyLoss(), optimizer=optimizer)
    around_the_runs({"its step with AdamW": lambda: trainer.step(x, labels)})


if __name__ == "__main__":
    main()
