"""Feature stores, as `tenure embed` writes them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from . import _native


class Features(Mapping[str, NDArray[np.float32]]):
    """A read-only mapping from a photo's name to its vector. It holds the names, and reads a vector when asked."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, self._store = os.path.abspath(folder), _native.FeatureStore(folder)
        self._names = dict.fromkeys(sorted(self._store.names()))

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        found = self._store.get(name) if name in self._names else None
        if found is None:
            raise KeyError(name)
        return found[0]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[type[Features], tuple[str]]:
        return Features, (self._folder,)

    def __repr__(self) -> str:
        return f"<tenure.Features of {len(self):,} photos in {self._folder}>"


def load_features(folder: str | os.PathLike[str]) -> Features:
    """Opens a folder of Parquet files with the columns `name` and `embedding`. It pickles, for a DataLoader's workers."""
    return Features(folder)
