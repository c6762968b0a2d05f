#!/usr/bin/env python3
"""Counts what decides the speed on a real GPU, for the portable target, and fails where a count is above its bound.

It needs no GPU, but a release build, PyTorch to export two models, and what `reference/amd/amd-stats` needs.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from planning import timed
from versus_peers import MODELS, ROOT, SGD, TENURE, last_json

Kernel = dict[str, Any]
STEP = ["resnet50", "--batch", 32, *SGD]
LARGE_PRODUCT = 50e6


def exported(name: str) -> Path:
    if not (MODELS / f"{name}.onnx").exists():
        timed(sys.executable, ROOT / "reference" / "export_models.py", MODELS, name)
    return MODELS / f"{name}.onnx"


def kernels(*job: object) -> list[Kernel]:
    return list(json.loads(timed(TENURE, "plan", *job, "--json")[1].stdout)["kernels"])


def compiled_for_amd(*job: object) -> list[Kernel]:
    """Each kernel, with the figures of its machine code."""
    with tempfile.TemporaryDirectory() as folder:
        planned = kernels(*job, "--emit-wgsl", folder)
        lines = timed(ROOT / "reference" / "amd" / "amd-stats", *Path(folder).glob("0-*.wgsl"))[1].stdout.splitlines()
    figures = {Path(it["shader"]).stem: it for it in map(json.loads, lines)}
    return [figures[f"0-{kernel['shader']}"] | kernel for kernel in planned]


def with_loops(job: list[Kernel]) -> list[Kernel]:
    """The products that loop, which depthwise convolutions do not."""
    return [kernel for kernel in job if kernel["product"] and kernel["loop"]]


def other_instructions(job: list[Kernel]) -> float:
    """For each multiply-add, as the mean over all that the loops perform."""
    products = with_loops(job)
    weighted = sum(it["flops"] * it["loop"]["other_vector"] / it["loop"]["fma"] for it in products)
    return float(weighted / sum(it["flops"] for it in products))


def drains(*job: object) -> float:
    """Of one run, without those of loading."""
    command = [ROOT / "reference" / "gpu-meter", TENURE, "bench", *job, "--target", "portable", "--runs"]
    one, two = (last_json(timed(*command, runs)[1].stderr)["drains"] for runs in (1, 2))
    return float(two - one)


def main() -> int:
    vit, mobilenet = exported("vit_small"), exported("mobilenet_v2")
    step, transformer = compiled_for_amd(*STEP), compiled_for_amd(vit, "--batch", 1)
    resnet, mobile = (compiled_for_amd(model, "--batch", 32) for model in ("resnet50", mobilenet))
    at_batch_1 = [kernels(model, "--batch", 1) for model in ("resnet18", "resnet50", "vgg16", mobilenet)]
    large = [it for job in (step, transformer, *at_batch_1) for it in job if it["flops"] > LARGE_PRODUCT]
    counts = [
        ("dispatches of a ResNet-50 step", len(step), 650),
        ("GB that it moves outside products", sum(it["bytes"] for it in step if not it["product"]) / 1e9, 12),
        ("dispatches of vit_small", len(transformer), 120),
        ("waits in a product's loop", max(it["loop"]["round_trips"] for it in with_loops(step + resnet + mobile)), 1),
        ("other instructions for each multiply-add, ResNet-50", other_instructions(resnet), 0.2),
        ("the same, MobileNetV2", other_instructions(mobile), 0.2),
        ("the same, the step", other_instructions(step), 0.2),
        ("spills", sum(it["spills"] for it in step + transformer + resnet + mobile), 0),
        ("drains of ResNet-18 at batch 16", drains("resnet18", "--batch", 16), 1),
        ("drains of ResNet-18 in 24 MiB", drains("resnet18", "--budget", "24MiB"), 1),
        ("GFLOP of VGG16's longest dispatch", max(it["flops"] for it in kernels("vgg16", "--batch", 128)) / 1e9, 50),
        ("large products with under 128 workgroups", sum(it["workgroups"] < 128 for it in large), 0),
    ]
    for name, count, bound in counts:
        print(f"{name}: {count:.3g} (at most {bound})")
    return int(any(count > bound for _, count, bound in counts))


if __name__ == "__main__":
    sys.exit(main())
