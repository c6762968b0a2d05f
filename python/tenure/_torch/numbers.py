"""Python numbers that change from call to call, such as mixup's share.

While tracing, such a number is a stand-in that writes what is done with it on a tape. Each call plays the tape with the
present values. Arithmetic gives inputs of the graph, and a comparison gives a condition that must come out as it did.
"""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .holders import are_equal, is_a, is_number
from .reach import Seen


class Entry(NamedTuple):
    # None reads a place, which is the only operand.
    function: Callable[..., Any] | None
    operands: tuple[Any, ...]
    # The places that it is computed from.
    sources: frozenset[Seen]
    # It decides the type of the graph's input.
    kind: type


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # For each condition, its position and what it must be.
        self.conditions: dict[int, Any] = {}
        self.values: list[Any] = []

    def read(self, place: Seen) -> Number:
        return self._add(Entry(None, (place,), frozenset([place]), type(place.first)), place.first)

    def apply(self, function: Callable[..., Any], *operands: Any) -> Number:
        value = function(*map(value_of, operands))
        sources = (self.entries[it.position].sources for it in operands if type(it) is Number)
        return self._add(Entry(function, operands, frozenset().union(*sources), type(value)), value)

    def fix(self, number: Number) -> Any:
        """Its value, for which alone the trace then holds."""
        return self.conditions.setdefault(number.position, number.value)

    def objection(self) -> str | None:
        """Plays the tape."""
        values = self.values = []
        for position, (function, operands, sources, kind) in enumerate(self.entries):
            arguments = (values[it.position] if type(it) is Number else it for it in operands)
            try:
                values.append(function(*arguments) if function else operands[0].value)
                holds = position not in self.conditions or are_equal(values[-1], self.conditions[position])
            except (ArithmeticError, ValueError):
                holds = False
            if not holds or type(values[-1]) is not kind:
                place = min(sources, key=lambda it: it.name)
                return f"`{place.name}` has changed, and the code needs it as a plain number{place.line}"
        return None

    def _add(self, entry: Entry, value: Any) -> Number:
        self.entries.append(entry)
        self.values.append(value)
        return Number(self, len(self.entries) - 1, value)


class Number:
    """It is no subclass of `float`, whose value C code would read without a word."""

    __slots__ = ("position", "tape", "value")

    def __init__(self, tape: Tape, position: int, value: Any) -> None:
        self.tape, self.position, self.value = tape, position, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        if name == "item":
            return lambda: self.tape.apply(type(self.value).item, self)
        self.tape.fix(self)
        return attribute

    def __deepcopy__(self, _: Any) -> Number:
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            return followed(ufunc)(*operands)
        return getattr(ufunc, method)(*map(fixed, operands), **options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return followed(function)(*args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(fixed(self), dtype)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_numbers(fixed, (args, kwargs or {}))
        return func(*args, **kwargs)


def value_of(operand: Any) -> Any:
    return operand.value if type(operand) is Number else operand


def fixed(operand: Any) -> Any:
    return operand.tape.fix(operand) if type(operand) is Number else operand


def map_numbers(function: Callable[[Number], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_numbers(function, it) for it in value)
    if type(value) is dict:
        return {key: map_numbers(function, it) for key, it in value.items()}
    if type(value) is slice:
        return slice(*map_numbers(function, (value.start, value.stop, value.step)))
    return function(value) if type(value) is Number else value


def followed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which goes on the tape where it takes numbers. Any result but a number is a condition."""

    def call(*operands: Any, **options: Any) -> Any:
        numbers = [it for it in operands if type(it) is Number]
        are_numbers = all(type(it) is Number or is_a(it, (int, float, np.number)) for it in operands)
        if options or not (numbers and are_numbers):
            return function(*map_numbers(fixed, operands), **map_numbers(fixed, options))
        result = numbers[0].tape.apply(function, *operands)
        return result if is_number(result.value) else fixed(result)

    return call


def binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Number, Any], Any]:
    def method(number: Number, other: Any) -> Any:
        is_text = is_a(other, str) and function is not operator.mul
        if other is None or is_text or is_a(other, torch.Tensor):
            return NotImplemented
        return followed(function)(*((other, number) if is_reflected else (number, other)))

    return method


for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"]:
    setattr(Number, f"__{name}__", binary(getattr(operator, f"__{name}__"), is_reflected=False))
    setattr(Number, f"__r{name}__", binary(getattr(operator, f"__{name}__"), is_reflected=True))
for name in ["lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(Number, f"__{name}__", binary(getattr(operator, name), is_reflected=False))
for own in (operator.neg, operator.pos, operator.invert, abs, round, divmod, math.floor, math.ceil, math.trunc, bool):
    setattr(Number, f"__{own.__name__}__", followed(own))
# Python wants these to give the real thing.
EXACT = {"int": int, "float": float, "index": operator.index, "hash": hash, "str": str, "repr": repr}
for name, convert in EXACT.items():
    setattr(Number, f"__{name}__", lambda number, convert=convert: fixed(number.tape.apply(convert, number)))
setattr(Number, "__format__", lambda number, form: fixed(number.tape.apply(format, number, form)))  # noqa: B010

FOLLOWED_MATH = types.SimpleNamespace(
    **{name: followed(it) if is_a(it, types.BuiltinFunctionType) else it for name, it in vars(math).items()}
)


def followed_math(value: Any) -> Any:
    """For `math` and its functions, what takes stand-ins too."""
    if is_a(value, types.BuiltinFunctionType) and value.__self__ is math:
        return getattr(FOLLOWED_MATH, value.__name__)
    return FOLLOWED_MATH if value is math else value


def float_with(convert: Callable[[Any], Any]) -> type:
    """What stands for the name `float`: it converts in this way, and is `float` to `isinstance`."""

    class Like(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, float)

        def __call__(cls, value: Any = 0.0) -> Any:
            return convert(value)

    return Like("float", (float,), {})
