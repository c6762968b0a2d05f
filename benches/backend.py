#!/usr/bin/env python3
"""Times a training step through the torch.compile backend, as a ratio to `Trainer`'s in the same run."""

from __future__ import annotations

import copy
import statistics
import sys
import time
from collections.abc import Callable

import tenure
import torch
import torchvision
from torch.nn import functional as F

BATCH = 32
# For each size of the photos, the rounds that are timed.
ROUNDS = {224: 5, 32: 21}


def steps(side: int) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    x, labels = torch.randn(BATCH, 3, side, side), torch.randint(10, (BATCH,))
    modules = [first := torchvision.models.resnet18(num_classes=10), copy.deepcopy(first)]
    optimizers = [torch.optim.SGD(it.parameters(), 0.01, momentum=0.9) for it in modules]
    trainer = tenure.Trainer(modules[0], (x, labels), loss=F.cross_entropy, optimizer=optimizers[0])
    modules[1].compile(backend="tenure")

    def own_loop() -> None:
        optimizers[1].zero_grad()
        F.cross_entropy(modules[1](x), labels).backward()
        optimizers[1].step()

    return {"trainer": lambda: trainer.step(x, labels), "backend": own_loop}


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> None:
    print("| Photos | `Trainer`, ms | The backend, ms | Ratio |\n|---|---|---|---|")
    for side in map(int, sys.argv[1:]) if sys.argv[1:] else ROUNDS:
        both = steps(side).values()
        # In turns, so that both meet the same machine. The first rounds build the shaders.
        rounds = [[seconds(it) for it in both] for _ in range(2 + ROUNDS.get(side, 5))][2:]
        trainer, backend = (1e3 * statistics.median(it) for it in zip(*rounds))
        print(f"| {side}x{side} | {trainer:,.0f} | {backend:,.0f} | {backend / trainer:.2f} |")


if __name__ == "__main__":
    main()
