#!/usr/bin/env python3
"""Prints the table of docs/budgets.md: each job's plan and the time to make it and, for the quick ones, the time of a
run against that with no budget. It needs a release build."""

from __future__ import annotations

import json

from planning import timed
from versus_peers import TENURE, median_ms

MIB = 2**20
SGD = "--loss cross-entropy --optimizer sgd --momentum 0.9"
JOBS = [
    ("vgg16 --batch 16", 128),
    ("resnet101 --batch 32", 192),
    ("inception-regressor --batch 256", 32),
    ("resnet50 --shape 1x3x1536x1536", 192),
    (f"resnet50 --batch 32 {SGD}", 1800),
    (f"resnet50 --batch 184 {SGD}", 4352),
    (f"resnet50 --batch 184 {SGD}", 3072),
    (f"vgg16 --batch 176 {SGD}", 2048),
    ("fpn-p3 --batch 40 --loss info-nce --freeze-norm", 512),
]
TIMED_JOBS = 4


def main() -> None:
    for number, (job, budget) in enumerate(JOBS):
        free = [*job.split(), "--json"]
        bound = [*free, "--budget", f"{budget}MiB"]
        seconds, result = timed(TENURE, "plan", *bound)
        plan = json.loads(result.stdout)
        extra = plan["recomputed_flops"] / (plan["flops"] - plan["recomputed_flops"])
        line = f"{job}: {plan['total_bytes'] / MIB:.0f} of {budget} MiB, {extra:.1%} extra, planned in {seconds:.1f} s"
        if number < TIMED_JOBS:
            with_budget, without = (median_ms(TENURE, "bench", *options, "--runs", 2) for options in (bound, free))
            line += f", {with_budget:.0f} ms against {without:.0f} ({with_budget / without:.2f} times)"
        print(line, flush=True)


if __name__ == "__main__":
    main()
