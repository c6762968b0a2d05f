#!/usr/bin/env python3
"""Runs Tenure and onnxruntime-web on the WebGPU of one Chromium, and checks every answer against PyTorch's.

Each runtime gets a page of its own, with empty caches, and their runs take turns. TENURE names the binary.
"""

from __future__ import annotations

import argparse
import json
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
TENURE_START = """async (name) => {
  const { load } = await import("tenure");
  const model = await load(`/${name}.tenure`);
  globalThis.run = async (input) => (await model.run({ input })).output.data;
}"""
PEER_START = """async (name) => {
  const { InferenceSession, Tensor } = await import("/node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs");
  const externalData = [{ path: `${name}.onnx.data`, data: `/${name}.onnx.data` }];
  const session = await InferenceSession.create(`/${name}.onnx`, { executionProviders: ["webgpu"], externalData });
  globalThis.run = async ({ data, shape }) => (await session.run({ input: new Tensor(data, shape) })).output.data;
}"""


@dataclass
class Figures:
    page: Page
    download: int
    first_ms: float
    runs_ms: list[float] = field(default_factory=list)


def starts(name: str, folder: Path) -> dict[str, str]:
    """Puts the model's files into the folder, and gives the script that loads it for each runtime."""
    if not (MODELS / f"{name}.onnx").exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        export(name, WORKLOADS[name], MODELS)
    for file in MODELS.glob(f"{name}.onnx*"):
        (folder / file.name).symlink_to(file)
    scripts = {"onnxruntime-web": f"({PEER_START})('{name}')"}
    for target in ("portable", "portable-cpu"):
        options = ["--batch", "1", "--target", target, "-o", f"{folder}/{name}-{target}.tenure"]
        subprocess.run([TENURE, "compile", MODELS / f"{name}.onnx", *options], check=True, stdout=subprocess.DEVNULL)
        scripts[f"Tenure, `{target}`"] = f"({TENURE_START})('{name}-{target}')"
    return scripts


def empty_page(browser: Browser, site: str) -> Page:
    page = browser.new_page()
    page.add_init_script(web_site.METER)
    page.goto(site)
    return page


def timed(page: Page, work: str) -> float:
    script = f"async () => {{ const start = performance.now(); await {work}; return performance.now() - start; }}"
    return float(page.evaluate(script))


def first_result(page: Page, start: str, name: str, folder: Path) -> Figures:
    x, expected = (np.load(MODELS / f"{name}.{kind}.npy")[:1] for kind in ("input", "output"))
    fill = "(json) => { const [values, shape] = JSON.parse(json); input = { data: Float32Array.from(values), shape }; }"
    page.evaluate(fill, json.dumps([x.ravel().tolist(), x.shape]))
    paths: set[str] = set()
    page.on("request", lambda request: paths.add(urlparse(request.url).path))
    first_ms = timed(page, f"{start}.then(async () => (globalThis.output = await run(input)))")
    error = np.linalg.norm(page.evaluate("[...output]") - expected.ravel()) / np.linalg.norm(expected)
    assert error < TOLERANCE, f"{name} is off by {error:.1e}"
    scripts = [folder / path[1:] for path in paths if path.startswith("/node_modules/")]
    return Figures(page, web_site.gzipped_bytes(scripts), first_ms)


def compare(name: str, site: str, folder: Path, rounds: int) -> None:
    scripts = starts(name, folder)
    with web_site.chromium() as browser:
        runtimes = {it: first_result(empty_page(browser, site), start, name, folder) for it, start in scripts.items()}
        for _ in range(rounds):
            for figures in runtimes.values():
                figures.runs_ms.append(timed(figures.page, "run(input)"))
        peer_ms = statistics.median(runtimes["onnxruntime-web"].runs_ms)
        for runtime, figures in runtimes.items():
            run_ms, gpu = statistics.median(figures.runs_ms), figures.page.evaluate("meter.gpuPeak")
            # Sampling takes time, so it has a loading of its own.
            loading = web_site.greatest_heap_bytes(empty_page(browser, site), scripts[runtime])
            heap = max(loading, web_site.heap_bytes(figures.page))
            cells = [f"{figures.download / 1000:,.0f}", f"{figures.first_ms / 1000:.1f}", f"{run_ms:,.0f}"]
            cells += [f"{peer_ms / run_ms:.1f}", f"{gpu / MIB:.1f}", f"{heap / MIB:.1f}"]
            print(f"| {name} | {runtime} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["inception", "resnet18_32", "mobilenet_v2", "resnet50"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, web_site.served(Path(name)) as site:
        web_site.install(Path(name))
        web_site.npm_install(Path(name), PEER)
        print("| Model | Runtime | Download, KB | First result, s | Run, ms | Speed | GPU, MiB | Heap, MiB |")
        print("|---|---|---|---|---|---|---|---|")
        for workload in arguments.workloads:
            compare(workload, site, Path(name), arguments.rounds)


if __name__ == "__main__":
    main()
