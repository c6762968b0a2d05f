"""Torch's symbolic sizes, and what it has assumed about them, in the terms of a graph."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch

from ..errors import TraceError
from .size import least, most
from .value import Builder, Value

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# By the names of the classes of sympy's and torch's expressions.
WHOLE = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": least,
    "Max": most,
}
RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# Each takes a numerator and a denominator above 0.
ROUNDINGS = {
    "FloorToInt": operator.floordiv,
    "CeilToInt": lambda above, below: -(-above // below),
    "TruncToInt": lambda above, below: above // below if above >= 0 else -(-above // below),
}
REAL = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": lambda base, exponent: base.op("Pow", exponent),
}


class Symbols:
    def __init__(self, builder: Builder, sizes: Mapping[sympy.Symbol, Any]) -> None:
        self._builder, self._sizes = builder, dict(sizes)
        self._symbols = set(sizes)

    def assume(self, shape_env: Any) -> None:
        """Narrows the graph's ranges to where the program takes the steps that torch has recorded."""
        assertions = (it for group in shape_env.deferred_runtime_asserts.values() for it in group)
        for fact in (it.expr for it in (*shape_env.guards, *assertions) if it.expr.free_symbols <= self._symbols):
            if not self._truth(fact):
                raise TraceError(f"torch has assumed {fact}, which does not hold for the example")

    def knows(self, value: Any) -> bool:
        """Whether it depends on the inputs' sizes alone, and not on their values."""
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        return all(it.node.expr.free_symbols <= self._symbols for it in sizes if isinstance(it, SYMBOLIC))

    def value_of(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        convert = {torch.SymInt: self._whole, torch.SymFloat: self._real, torch.SymBool: self._truth}[type(number)]
        return convert(number.node.expr)

    def shape_of(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        return tuple(map(self.value_of, tensor.shape))

    def _whole(self, expression: Any) -> Any:
        if expression not in self._sizes:
            self._sizes[expression] = self._new_whole(expression)
        return self._sizes[expression]

    def _new_whole(self, expression: Any) -> Any:
        kind, parts = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if kind in WHOLE and all(it.is_integer for it in parts):
            return functools.reduce(WHOLE[kind], map(self._whole, parts))
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            return math.prod([self._whole(parts[0])] * int(parts[1]))
        if kind in ROUNDINGS and (ratio := self._ratio(parts[0])):
            return ROUNDINGS[kind](*ratio)
        return int(self._pinned(expression))

    def _ratio(self, expression: Any) -> tuple[Any, int] | None:
        """As a size over a number, where floats compute that so well that it rounds to the same whole number."""
        kind, parts = type(expression).__name__, expression.args
        if kind == "ToFloat" or expression.is_integer:
            return self._whole(parts[0] if kind == "ToFloat" else expression), 1
        if (
            kind in ("IntTrueDiv", "FloatTrueDiv")
            and parts[1].is_number
            and float(parts[1]).is_integer()
            and parts[1] > 0
        ):
            ratio = self._ratio(parts[0])
            return ratio and (ratio[0], int(parts[1])) if ratio and ratio[1] == 1 else None
        if kind == "Mul" and len(parts) == 2 and parts[0].is_number:
            factor, ratio = Fraction(float(parts[0])), self._ratio(parts[1])
            if ratio and ratio[1] == 1 and max(factor.denominator, abs(factor.numerator)) <= 1024:
                return ratio[0] * factor.numerator, factor.denominator
        return None

    def _real(self, expression: Any) -> Value | float:
        kind, parts = type(expression).__name__, expression.args
        if expression.is_number:
            return float(expression)
        if kind == "ToFloat" or expression.is_integer:
            return self._builder.typed(self._whole(parts[0] if kind == "ToFloat" else expression), "f32")
        operands = [self._builder.typed(self._real(it), "f32") for it in parts if kind in (*REAL, "OpaqueUnaryFn_sqrt")]
        if kind in REAL:
            return functools.reduce(REAL[kind], operands)
        return operands[0].op("Sqrt") if operands else float(self._pinned(expression))

    def _truth(self, expression: Any) -> bool:
        if isinstance(expression, sympy.And):
            return all(map(self._truth, expression.args))
        if isinstance(expression, sympy.Or):
            return any(map(self._truth, sorted(expression.args, key=self._fails_for_the_example)))
        if isinstance(expression, sympy.Not):
            return not self._truth(expression.args[0])
        if expression.is_Relational and all(it.is_integer for it in expression.args):
            return bool(RELATIONS[expression.rel_op](*map(self._whole, expression.args)))
        return bool(self._pinned(expression))

    def _fails_for_the_example(self, expression: Any) -> bool:
        return not expression.subs({it: self._builder.example(self._sizes[it]) for it in expression.free_symbols})

    def _pinned(self, expression: Any) -> Any:
        return expression.subs({it: int(self._sizes[it]) for it in expression.free_symbols})
