#!/usr/bin/env python3
"""Prints the figures of docs/large-models.md: the plans, the time to make the first as a ratio to `torch.export`'s, and
the time of a step as a ratio to that with no budget. Give `plans`, `planning` or `steps` for only one of those."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "reference"))

import tenure
import torch
from large_steps import MIB, PLANNED, RUN, seeded

ROUNDS = 3


def seconds(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def plans() -> None:
    for name, (make, budget) in PLANNED.items():
        step = make()
        plan = tenure.plan(step.module, **step.arguments(), budget=budget * MIB)
        extra = plan.recomputed_flops / (plan.flops - plan.recomputed_flops)
        sizes = (it / MIB for it in (plan.total_bytes, plan.host_bytes, plan.transferred_bytes))
        print("{}: {:.0f} of {budget} MiB, host {:.0f}, moved {:.0f}".format(name, *sizes, budget=budget), end="")
        print(f", {extra:.0%} extra", flush=True)


def first_time_of(way: str) -> float:
    make, budget = next(iter(PLANNED.values()))
    step = make()
    if way == "export":
        return seconds(torch.export.export, step.module, (step.batches[0][0].to("meta"),), strict=False)
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        return seconds(tenure.plan, step.module, **step.arguments(), budget=budget * MIB)


def planning() -> None:
    """Each in a process of its own, with no plan in the cache."""
    for _ in range(ROUNDS):
        times = []
        for way in ("export", "plan"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                times.append(pool.apply(first_time_of, (way,)))
        export, plan = times
        print(f"planning: {plan:.1f} s against {export:.1f} for torch.export ({plan / export:.2f} times)", flush=True)


def steps() -> None:
    for name, (_, budget) in RUN.items():
        both = [seeded(name), seeded(name)]
        trainers = [tenure.Trainer(it.module, **it.arguments(), budget=b) for it, b in zip(both, (budget * MIB, None))]
        # The driver compiles its shaders in the first.
        rounds = [[seconds(it.step, *both[0].batches[0]) for it in trainers] for _ in range(1 + ROUNDS)][1:]
        within, without = map(statistics.median, zip(*rounds))
        print(f"{name}: a step takes {within:.1f} s against {without:.1f} ({within / without:.2f} times)", flush=True)


if __name__ == "__main__":
    for part in (plans, planning, steps):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
