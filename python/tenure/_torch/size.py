"""A size that varies within one graph, which operators' definitions use as they would an `int`."""

from __future__ import annotations

from typing import Any

from .. import _native


class Size:
    """Arithmetic gives another. A comparison narrows the graph's ranges to where its answer holds, and a use as a
    plain number narrows them to one value."""

    def __init__(self, tracer: _native.Tracer, formula: _native.Formula) -> None:
        self.tracer, self.formula = tracer, formula

    def __add__(self, other: Any) -> Any:
        return wrapped(self.tracer, self.formula.plus(native(other))) if is_size(other) else self._plain(other) + other

    def __mul__(self, other: Any) -> Any:
        return wrapped(self.tracer, self.formula.times(native(other))) if is_size(other) else self._plain(other) * other

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: int | Size) -> Any:
        return quotient(self.tracer, self, other)

    def __rfloordiv__(self, other: int) -> Any:
        return quotient(self.tracer, other, self)

    def __mod__(self, other: int | Size) -> Any:
        return self - self // other * other

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __pow__(self, other: float) -> Any:
        return int(self) ** other

    def __eq__(self, other: object) -> bool:
        return (
            self.tracer.is_zero(native(self - other))
            if is_size(other)
            else isinstance(other, float) and int(self) == other
        )

    def __lt__(self, other: Any) -> bool:
        return self.tracer.is_negative(native(self - other)) if is_size(other) else bool(int(self) < other)

    def __gt__(self, other: Any) -> bool:
        return bool(-self < -other)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.tracer.pin(self.formula)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(self.tracer.example(self.formula))

    def _plain(self, beside: Any) -> Any:
        """For arithmetic with a float or a traced value."""
        return beside.beside(self) if hasattr(beside, "beside") else int(self)


def is_size(value: Any) -> bool:
    return isinstance(value, int | Size)


def native(size: int | Size) -> int | _native.Formula:
    return size.formula if isinstance(size, Size) else size


def wrapped(tracer: _native.Tracer, size: int | _native.Formula) -> Any:
    return size if isinstance(size, int) else Size(tracer, size)


def quotient(tracer: _native.Tracer, size: int | Size, divisor: int | Size) -> Any:
    if divisor < 0:
        size, divisor = -size, -divisor
    return wrapped(tracer, tracer.divide(native(size), native(divisor)))


def least(left: Any, right: Any) -> Any:
    """As `min`, which would narrow the ranges."""
    varying = left if isinstance(left, Size) else right
    if not (isinstance(varying, Size) and is_size(left) and is_size(right)):
        return min(left, right)
    return wrapped(varying.tracer, varying.tracer.least(native(left), native(right)))


def most(left: Any, right: Any) -> Any:
    return -least(-left, -right)
