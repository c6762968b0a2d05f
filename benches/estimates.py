#!/usr/bin/env python3
"""Describes the device, and prints the estimated time of some jobs for it beside the measured one. It needs a release
build."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from planning import timed
from versus_peers import SGD, TENURE

JOBS = [
    ["resnet18"],
    ["resnet50", "--batch", "8"],
    ["vgg16", "--budget", "128MiB"],
    ["inception-regressor", "--batch", "16"],
    ["resnet18", "--shape", "32x3x32x32", *SGD],
]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        card = Path(folder) / "card.json"
        card.write_text(timed(TENURE, "devices", "--describe")[1].stdout)
        print(json.loads(card.read_text())["speed"])
        for job in JOBS:
            times = json.loads(timed(TENURE, "bench", *job, "--target", card, "--runs", 5, "--json")[1].stdout)
            estimated, measured = times["estimated_ms"], times["median_ms"]
            print(f"{' '.join(job)}: {estimated:.1f} ms estimated, {measured:.1f} measured", flush=True)


if __name__ == "__main__":
    main()
