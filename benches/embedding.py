#!/usr/bin/env python3
"""Times the whole of `tenure embed` on copies of a photo against `tenure bench` at the same batch. It needs a release
build. The argument is the number of photos."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

from planning import timed
from versus_peers import ROOT, TENURE, median_ms

BATCH = 8


def main(count: str = "256") -> None:
    model = ["resnet50", "--batch", str(BATCH)]

    def benched() -> float:
        return 1000 * BATCH / median_ms(TENURE, "bench", *model, "--runs", 4, "--json")

    with tempfile.TemporaryDirectory() as folder:
        photos = Path(folder) / "photos"
        photos.mkdir()
        for number in range(int(count)):
            shutil.copy(ROOT / "photos" / "coffee.jpg", photos / f"{number}.jpg")
        before = benched()
        rate = int(count) / timed(TENURE, "embed", *model, photos, "-o", Path(folder) / "store")[0]
        after = benched()
    share = 2 * rate / (before + after)
    print(f"embed: {rate:.2f} photos a second; bench: {before:.2f} before and {after:.2f} after ({share:.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
