"""How a run's outputs reach the caller: as results, and as writes to the arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from ._arrays import Packed, is_tensor, overlap, overwrite, unpack
from ._nesting import Outline, put_together
from .errors import InputError

# The keys that lead to a place in the arguments, and what goes there. None deletes it, and a last key of None stands for
# all items of a list.
Write = tuple[Sequence[str | int | None], Outline | None]


@dataclasses.dataclass
class Delivery:
    """It is JSON, and is saved in artifacts."""

    results: Outline
    # For each input that is changed in place, the output that has its new elements.
    overwritten: dict[str, str] = dataclasses.field(default_factory=dict)
    writes: list[Write] = dataclasses.field(default_factory=list)

    def check(self, arrays: Mapping[str, Any]) -> None:
        """Refuses a call whose writes could not be made, before it runs."""
        for name in (it for it in self.overwritten if it in arrays):
            array = arrays[name]
            if not (is_tensor(array) or isinstance(array, np.ndarray) and array.flags.writeable):
                raise InputError(f"the model changes `{name}` in place, and it is read-only; give a copy")
            for other in (it for it in arrays if it != name and overlap(array, arrays[it])):
                raise InputError(
                    f"the model changes `{name}` in place, and `{other}` shares its memory; give a copy of one"
                )

    def write(self, arguments: Mapping[str, Any], arrays: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for name, output in self.overwritten.items():
            overwrite(arrays[name], values[output])
        for (*path, key), outline in self.writes:
            holder: Any = arguments
            for step in path:
                is_field = isinstance(step, str) and not isinstance(holder, Mapping)
                holder = getattr(holder, str(step)) if is_field else holder[step]
            place(holder, key, outline, {**values, **arrays})


def place(holder: Any, key: str | int | None, outline: Outline | None, values: Mapping[str, Any]) -> None:
    entries = holder if isinstance(holder, MutableMapping | list) else vars(holder)
    at: Any = slice(None) if key is None else key
    if outline is None:
        del entries[at]
    else:
        entries[at] = put_together(outline, values)


def unpacked(outputs: Mapping[str, Packed], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """As the kind of array that the first argument is."""
    like = next(iter(arrays.values()), None)
    return {name: unpack(packed, like) for name, packed in outputs.items()}
