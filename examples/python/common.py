"""What the examples share."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2


def parser(description: str | None, **sizes: int) -> argparse.ArgumentParser:
    """With an option for each size, so that a job can be run small."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=" ")
    return parser


def photos(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def read_photo(path: Path, size: int) -> torch.Tensor:
    steps = [v2.Resize(size * 8 // 7), v2.CenterCrop(size), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps.append(v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return v2.Compose(steps)(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
