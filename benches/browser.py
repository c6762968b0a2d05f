#!/usr/bin/env python3
"""Runs Tenure and onnxruntime-web on the WebGPU of one Chromium, and checks every answer against PyTorch's.

Each runtime gets a page of its own, with empty caches, and their runs take turns. TENURE names the binary.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
from playwright.sync_api import Browser, Page

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "reference"))

import web_site
from export_models import export
from workloads import WORKLOADS

MODELS = ROOT / "target" / "workloads"
TENURE = os.environ.get("TENURE", ROOT / "target" / "release" / "tenure")
PEER = "onnxruntime-web@1.31.1"
TOLERANCE = 1e-4
MIB = 2**20

# Each loads a model, and leaves a function from an input to the output's elements.
STARTS = {
    "Tenure": """async (name) => {
      const { load } = await import("tenure");
      const model = await load(`/${name}.tenure`);
      globalThis.run = async (input) => (await model.run({ input })).output.data;
    }""",
    "onnxruntime-web": """async (name) => {
      const ort = await import("/node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs");
      const externalData = [{ path: `${name}.onnx.data`, data: `/${name}.onnx.data` }];
      const session = await ort.InferenceSession.create(`/${name}.onnx`, { executionProviders: ["webgpu"], externalData });
      globalThis.run = async ({ data, shape }) => (await session.run({ input: new ort.Tensor(data, shape) })).output.data;
    }""",
}
TIMED_RUN = "async () => { const start = performance.now(); await run(input); return performance.now() - start; }"


@dataclass
class Figures:
    page: Page
    download: int
    first_ms: float
    runs_ms: list[float] = field(default_factory=list)


def prepare(name: str, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Puts both runtimes' files into the folder, and gives one input with PyTorch's output."""
    if not (MODELS / f"{name}.onnx").exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        export(name, WORKLOADS[name], MODELS)
    for file in MODELS.glob(f"{name}.onnx*"):
        (folder / file.name).symlink_to(file)
    command = [TENURE, "compile", MODELS / f"{name}.onnx", "--batch", "1", "-o", folder / f"{name}.tenure"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return np.load(MODELS / f"{name}.input.npy")[:1], np.load(MODELS / f"{name}.output.npy")[:1]


def first_result(browser: Browser, site: str, folder: Path, start: str, name: str) -> Figures:
    x, expected = np.load(MODELS / f"{name}.input.npy")[:1], np.load(MODELS / f"{name}.output.npy")[0]
    x.tofile(folder / "input.bin")
    page, paths = browser.new_page(), set()
    page.add_init_script(web_site.METER)
    page.on("request", lambda request: paths.add(urlparse(request.url).path))
    page.goto(site)
    fill = "async (shape) => { globalThis.input = { data: new Float32Array(await (await fetch('/input.bin')).arrayBuffer()), shape }; }"
    page.evaluate(fill, x.shape)
    timed = f"async (name) => {{ const start = performance.now(); await ({start})(name); const output = await run(input); return [performance.now() - start, [...output]]; }}"
    first_ms, output = page.evaluate(timed, name)
    error = np.linalg.norm(output - expected.ravel()) / np.linalg.norm(expected)
    assert error < TOLERANCE, f"{name} is off by {error:.1e}"
    scripts = [folder / path[1:] for path in paths if path.startswith("/node_modules/")]
    return Figures(page, web_site.gzipped_bytes(scripts), first_ms)


def compare(name: str, site: str, folder: Path, rounds: int) -> None:
    prepare(name, folder)
    with web_site.chromium() as browser:
        runtimes = {runtime: first_result(browser, site, folder, start, name) for runtime, start in STARTS.items()}
        for _ in range(rounds):
            for figures in runtimes.values():
                figures.runs_ms.append(figures.page.evaluate(TIMED_RUN))
        own_ms = statistics.median(runtimes["Tenure"].runs_ms)
        for runtime, figures in runtimes.items():
            run_ms, gpu = statistics.median(figures.runs_ms), figures.page.evaluate("meter.gpuPeak")
            cells = [f"{figures.download / 1000:,.0f}", f"{figures.first_ms:,.0f}", f"{run_ms:,.1f}"]
            cells += [f"{run_ms / own_ms:.1f}", f"{gpu / MIB:.1f}", f"{web_site.heap_bytes(figures.page) / MIB:.1f}"]
            print(f"| {name} | {runtime} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["inception", "resnet18_32", "mobilenet_v2", "resnet50"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, web_site.served(Path(name)) as site:
        web_site.install(Path(name))
        web_site.npm_install(Path(name), PEER)
        print("| Model | Runtime | Download, KB | First result, ms | Run, ms | Of Tenure's | GPU, MiB | Heap, MiB |")
        print("|---|---|---|---|---|---|---|---|")
        for workload in arguments.workloads:
            compare(workload, site, Path(name), arguments.rounds)


if __name__ == "__main__":
    main()
