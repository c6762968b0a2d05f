"""Has torch trace with symbols for sizes, and assume no more about them than the script's own code does."""

from __future__ import annotations

import builtins
import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import source
from .holders import is_a

PLAIN_TYPES = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class Guarding(torch.overrides.TorchFunctionMode):
    """Inside its operators torch asks whether a size is 1, or equals another, to save a copy or choose a layout. Where
    the answer is no, it takes the general path, which holds either way. Such answers are not kept."""

    def __init__(self) -> None:
        self._is_scripts_turn = False

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        evaluate = ShapeEnv.evaluate_expr

        def evaluate_expr(shape_env: Any, question: Any, *args: Any, **kwargs: Any) -> Any:
            examples = shape_env.backed_var_to_val
            is_question = isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol
            if not self._is_scripts_turn and is_question and question.free_symbols <= examples.keys():
                answer = question.xreplace(examples)
                if is_general(question if answer else sympy.Not(question), examples):
                    return answer
            return evaluate(shape_env, question, *args, **kwargs)

        with (
            _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            patch.object(ShapeEnv, "evaluate_expr", evaluate_expr),
            patch.object(torch.SymInt, "__repr__", formatted),
            patch.object(torch.SymInt, "__format__", formatted, create=True),
        ):
            yield

    @contextlib.contextmanager
    def turn(self, is_scripts: bool) -> Iterator[None]:
        earlier, self._is_scripts_turn = self._is_scripts_turn, is_scripts
        try:
            yield
        finally:
            self._is_scripts_turn = earlier

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        for size, special in special_sizes(name, args, kwargs):
            bool(size == special)
        # What torch calls back is the script's code, and what compares sizes gives the script its answer.
        is_scripts = name in ("is_same_size", "is_contiguous") or any(map(callable, kwargs.values()))
        with self.turn(is_scripts):
            return func(*args, **kwargs)


def is_general(fact: Any, examples: Any) -> bool:
    """Whether it says only that a size is not 0 or 1, or that two differ."""
    if isinstance(fact, sympy.Not) and not isinstance(simpler := sympy.to_nnf(fact, simplify=False), sympy.Not):
        return is_general(simpler, examples)
    if isinstance(fact, sympy.And):
        return all(is_general(it, examples) for it in fact.args)
    if isinstance(fact, sympy.Or):
        return any(is_general(it, examples) for it in fact.args if it.xreplace(examples))
    if isinstance(fact, sympy.StrictGreaterThan | sympy.StrictLessThan):
        return bool(fact.lts in (0, 1))
    return isinstance(fact, sympy.Ne) or isinstance(fact, sympy.GreaterThan | sympy.LessThan) and fact.lts == 2


def special_sizes(name: str, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, int]]:
    """The sizes, each with the value at which the operator does something else."""
    if name == "cross":
        return [(size, 3) for size in (args[0] if args else kwargs["input"]).shape]
    return [(size, 1) for size in special_at_one(name, args, kwargs)]


def special_at_one(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if name in ("squeeze", "squeeze_"):
        axes = [*torch.utils._pytree.tree_leaves((args[1:], kwargs.get("dim", ())))]
        shape = (args[0] if args else kwargs["input"]).shape
        return [shape[axis] for axis in axes if shape] if axes else list(shape)
    if name == "batch_norm" and kwargs.get("training"):
        return [math.prod(args[0].shape[2:], start=args[0].shape[0])]
    if name == "instance_norm" and kwargs.get("use_input_stats"):
        return [math.prod(args[0].shape[2:])]
    if name in ("linspace", "logspace") or name.endswith("_window"):
        return [it for it in (*args, *kwargs.values()) if is_a(it, torch.SymInt)]
    return []


def formatted(size: torch.SymInt, form: str = "") -> str:
    """The script gets the number, since it may make a name or a key of it."""
    return format(int(size) if source.is_users(sys._getframe(1).f_code.co_filename) else repr(size.node), form)


def length(value: Any) -> Any:
    """Python's own `len` must give a plain number."""
    return value.shape[0] if is_a(value, torch.Tensor) and value.ndim else builtins.len(value)


def is_instance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or type(value) in PLAIN_TYPES and isinstance(PLAIN_TYPES[type(value)], kinds)
