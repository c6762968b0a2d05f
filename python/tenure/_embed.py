"""The job of `tenure embed`, for any module or any of timm's models."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import _native
from ._choices import Precision, choices
from ._model import Path, inference
from ._progress import task
from ._trace import HOST, Values
from .errors import FileError, InputError, TraceError

if TYPE_CHECKING:
    from torch import nn

DEFAULT_BATCH = 32
# What timm takes for a module that says nothing of its photos.
IMAGENET = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


class Embedded(NamedTuple):
    """What a call of `embed` has done."""

    embedded: int
    # Done earlier, or by another job.
    skipped: int
    # For each file that could not be used, why.
    failed: dict[str, str]
    # Of one photo's vector.
    shape: tuple[int, ...]
    images_per_second: float
    planned_bytes: int


class Job(NamedTuple):
    name: str
    fingerprint: str
    preprocess: str
    folder: Path
    store: Path
    batch: int | None
    checkpoint_every: int
    shard: str | None
    files: Path | None


def embed(
    model: nn.Module | str,
    folder: Path,
    out: Path,
    *,
    budget: str | float | None = None,
    batch: int | None = None,
    output: str | None = None,
    preprocess: Mapping[str, Any] | None = None,
    shard: str | None = None,
    files: Path | None = None,
    checkpoint_every: int = 2500,
    precision: Precision = "f32",
    device: str | int | None = None,
) -> Embedded:
    """Stores one vector for each photo in `folder`. A second call goes on where the first stopped.

    Args:
        model: A module that takes a batch of photos, or a timm name, which stands for its pretrained, pooled features.
        folder: The photos, which may lie in folders of their own.
        out: The feature store, a folder of Parquet files that `load_features` reads.
        batch: How many photos run at once, 32 by default.
        preprocess: Entries of timm's data config, such as `{"input_size": (3, 256, 256)}`. The others come from the
            module's `pretrained_cfg`, or else are ImageNet's.
        shard: "I/N" takes only share I of N.
        files: A file that names the photos to take, one on each line.
        checkpoint_every: After this many photos a file is written, so a job that is killed loses no more.

    The other arguments are those of `compile`.
    """
    chosen = choices(budget, precision, device=device)
    for name, count in {"batch": batch, "checkpoint_every": checkpoint_every}.items():
        if count is not None and count < 1:
            raise InputError(f"`{name}` is {count}; give a number of photos, from 1 up")
    module, name = (pretrained(model), model) if isinstance(model, str) else (model, type(model).__name__)
    config = data_config(module, preprocess or {})
    with task(f"embedding {folder}") as report:
        graph, weights = traced(module, (batch or DEFAULT_BATCH, *config["input_size"]), output)
        identity = fingerprint(module, output, weights)
        job = Job(name, identity, json.dumps(config), folder, out, batch, checkpoint_every, shard, files)

        def show(done: int, total: int) -> None:
            report.count = f": {done:,} of {total:,} photos"

        embedded, skipped, failed, shape, rate, planned = _native.embed([graph], weights, job, chosen, show)
    return Embedded(embedded, skipped, dict(failed), tuple(shape), rate, planned)


def pretrained(name: str) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise InputError(f"the model `{name}` comes from timm; run `pip install timm`, or give a module") from None
    try:
        with task(f"loading {name}"):
            return timm.create_model(name, pretrained=True, num_classes=0)
    except RuntimeError as error:
        raise InputError(
            f"timm cannot make `{name}`: {error}\n  see timm.list_pretrained(), or give a module"
        ) from None
    except OSError as error:
        raise FileError(f"cannot fetch the weights of `{name}`: {error}") from error


def data_config(module: nn.Module, given: Mapping[str, Any]) -> dict[str, Any]:
    for key in given.keys() - IMAGENET.keys():
        raise InputError(f"`preprocess` has no entry `{key}`; it has {', '.join(IMAGENET)}")
    own = getattr(module, "pretrained_cfg", None) or {}
    config: dict[str, Any] = {key: given.get(key) or own.get(key) or usual for key, usual in IMAGENET.items()}
    if np.shape(size := config["input_size"]) != (3,) or size[0] != 3:
        raise InputError(f"`input_size` is {size}; give (3, height, width)")
    return config


def traced(module: nn.Module, shape: tuple[int, ...], output: str | None) -> tuple[_native.Graph, Values]:
    """For any batch up to that of `shape`, with the weights."""
    rows, *photo = shape
    # One row does not show whether rows are independent.
    graph, weights = traced_at(module, (max(rows, 2), *photo), output)
    if not graph.has_independent_rows():
        if rows > 1:
            raise TraceError("a photo's vector could depend on the others in its batch\n  try batch=1")
        graph, weights = traced_at(module, shape, output)
    if len(outputs := graph.outputs()) != 1:
        raise InputError(
            f"a store holds one tensor, and the module gives {', '.join(outputs)}\n"
            "  name a submodule with `output`, or wrap the module"
        )
    return graph, weights


def traced_at(module: nn.Module, shape: tuple[int, ...], output: str | None) -> tuple[_native.Graph, Values]:
    entry, mirror, *_ = inference(module, np.empty(shape, np.float32), None, output)
    with HOST:
        trace = entry.source.frozen(entry.trace(entry.dims.largest))
        return trace.graph, mirror.values([trace])


def fingerprint(module: nn.Module, output: str | None, weights: Values) -> str:
    """Stores keep it, so how it is computed is part of their format."""
    digest = hashlib.sha256(json.dumps([type(module).__name__, output]).encode())
    for _, (elements, _) in sorted(weights, key=lambda it: it[0]):
        digest.update(elements.tobytes())
    return digest.hexdigest()[:16]
