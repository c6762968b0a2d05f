"""Whether a module's Python does the same for every size of the batch, which no graph of one size shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .._trace import Batches
from ..errors import TraceError
from .recording import Job, record


def compare_batches(several: Job, single: Job, batched: Sequence[str]) -> Batches:
    """`several` runs with a symbol for its batch, which stands for all sizes from 2 on. `single` has a batch of 1."""
    symbolic = record(several, is_rehearsal=True, symbolic_batch=batched)[0]
    rows = symbolic.inputs[batched[0]].shape[0]
    calls = symbolic.stand_ins.calls
    conditions = [guard.expr for guard in rows.node.shape_env.guards] if isinstance(rows, torch.SymInt) else None
    if conditions is None or not all(map(always_holds, conditions)) or not all(map(is_multiple, symbols(calls))):
        return Batches.DIFFERENT
    try:
        one = record(dataclasses.replace(single, tensors=several.tensors), is_rehearsal=True)[0].stand_ins.calls
    except TraceError:
        return Batches.ONE_ROW_DIFFERS
    expected = for_one_row(calls)
    if for_one_row(one) == expected:
        return Batches.ALIKE
    are_same_calls = [call[:2] for call in for_one_row(one)] == [call[:2] for call in expected]
    return Batches.ONE_ROW_HAS_OTHER_SHAPES if are_same_calls else Batches.ONE_ROW_DIFFERS


def symbols(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [it for item in value for it in symbols(item)]
    return [value.node.expr] if isinstance(value, torch.SymInt | torch.SymFloat) else []


def always_holds(condition: Any) -> bool:
    """Each input's batch has a symbol of its own, and they are all the same."""
    first, *others = condition.free_symbols
    return bool(condition.subs(dict.fromkeys(others, first)) == True)


def is_multiple(expression: Any) -> bool:
    """Of the batch. Two graphs show whether that is used as more than a size, but not so of `batch // 8`."""
    return bool(expression.is_number or expression.as_coeff_Mul()[1].is_Symbol)


def for_one_row(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [for_one_row(item) for item in value]
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return repr(int(value.node.expr.as_coeff_Mul()[0]))
    return repr(value)
