#!/usr/bin/env python3
"""Compiles graphs of 2,000 and 20,000 nodes, and prints how time and host memory grow. It needs the release binary,
or the one that is given."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from versus_peers import TENURE

SIZES = 2_000, 20_000
Layer = Callable[[str, str, str], list[onnx.NodeProto]]


def residual(x: str, weight: str, y: str) -> list[onnx.NodeProto]:
    steps = [("MatMul", [x, weight], f"{y}.product"), ("Tanh", [f"{y}.product"], f"{y}.bent")]
    steps += [("Add", [x, f"{y}.bent"], f"{y}.sum"), ("Softmax", [f"{y}.sum"], y)]
    return [helper.make_node(operator, inputs, [output]) for operator, inputs, output in steps]


def branch(total: str, weight: str, y: str) -> list[onnx.NodeProto]:
    """Each reads the input, so all can run first."""
    *layer, last = residual("0", weight, f"{y}.own")
    return [*layer, helper.make_node("Add", [total, last.input[0]], [y])]


def write(path: Path, layer: Layer, nodes: int) -> None:
    count, random = nodes // 4, np.random.default_rng(0)
    weights = [numpy_helper.from_array(random.standard_normal((16, 16), np.float32), f"w{n}") for n in range(count)]
    layers = [node for n in range(count) for node in layer(str(n), f"w{n}", str(n + 1))]
    x, y = (helper.make_tensor_value_info(str(n), onnx.TensorProto.FLOAT, [8, 16]) for n in (0, count))
    graph = helper.make_graph(layers, "layers", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)


def measured(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of resident MiB."""
    timed = ["/usr/bin/time", "-f", "%e %M", *map(str, command)]
    result = subprocess.run(timed, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    seconds, kibibytes = result.stderr.split()[-2:]
    return float(seconds), int(kibibytes) / 1024


def main(binary: str | os.PathLike[str] = TENURE) -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            "compile": ["compile", "-o", f"{folder}/m.tenure"],
            "gradients": ["plan", "--backward"],
            "training step": ["plan", "--loss", "mse", "--optimizer", "adam"],
        }
        for shape, layer in {"deep": residual, "wide": branch}.items():
            paths = [Path(folder) / f"{nodes}.onnx" for nodes in SIZES]
            for path, nodes in zip(paths, SIZES, strict=True):
                write(path, layer, nodes)
            for name, job in jobs.items():
                (t0, m0), (t1, m1) = (min(measured(binary, *job, path) for _ in range(2)) for path in paths)
                print(
                    f"{shape}, {name}: {t0:.2f} and {t1:.2f} s ({t1 / t0:.1f}x), {m0:.0f} and {m1:.0f} MiB ({m1 / m0:.1f}x)"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
