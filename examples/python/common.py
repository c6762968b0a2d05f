"""What the examples share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


def parser(description: str | None, **sizes: int) -> argparse.ArgumentParser:
    """With an option for each size, so that a job can be run small."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=" ")
    return parser


def photos(folder: Path) -> list[str]:
    """The names of those in the folder and below it, apart from hidden ones."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    names = sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))
    return names or sys.exit(f"{folder} has no photos; give a folder of {', '.join(SUFFIXES)} files")


def read_photos(folder: Path, names: Iterable[str], size: int) -> dict[str, torch.Tensor]:
    """One that cannot be read is named and left out."""
    found = {}
    for name in names:
        try:
            found[name] = read_photo(folder / name, size)
        except (OSError, Image.DecompressionBombError) as error:
            print(f"left out {name}: {error}", file=sys.stderr)
    return found


def read_photo(path: Path, size: int) -> torch.Tensor:
    image = ImageOps.exif_transpose(Image.open(path))
    # Converting would cut 16-bit values off at 255.
    if image.mode == "I;16":
        image = image.point(lambda value: value / 257)
    steps = [v2.Resize(size * 8 // 7), v2.CenterCrop(size), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps.append(v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return v2.Compose(steps)(image.convert("RGB"))
