#!/usr/bin/env python3
"""Times the page of a 7B model's step in headless Chromium, against one that only parses the same data."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "reference"))

import tenure
import web_site
from large_steps import language_model
from playwright.sync_api import Browser

ROUNDS = 5
# The rank of the adapters, if any, and the budget.
STEPS = {"LoRA in 1.5 GiB": (16, "1536MiB"), "all weights in 8 GiB": (None, "8GiB"), "LoRA, no fit": (16, "64MiB")}
ONLY_PARSING = '<script>JSON.parse(document.getElementById("plan").textContent)</script>'


def seconds_to_open(browser: Browser, path: Path) -> float:
    """Until it is drawn."""
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, web_site.chromium([]) as browser:
        paths = whole, bare = Path(folder) / "plan.html", Path(folder) / "bare.html"
        for name, (rank, budget) in STEPS.items():
            step = language_model("llama-7b", 2048, rank)
            html = tenure.plan(step.module, **step.arguments(), budget=budget).html()
            whole.write_text(html, encoding="utf-8")
            bare.write_text(html.rpartition("<script>")[0] + ONLY_PARSING, encoding="utf-8")
            own, parsing = ([seconds_to_open(browser, path) for _ in range(ROUNDS)] for path in paths)
            ratio = statistics.median(own) / statistics.median(parsing)
            print(f"{name}: {len(html) / 1e6:.1f} MB, the slowest opening {max(own):.2f} s, {ratio:.1f} times parsing")


if __name__ == "__main__":
    main()
