"""Recurrent layers as one operator each, which becomes a repeat, and packed sequences as padded ones with lengths."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from ..errors import TraceError
from . import source
from .value import Call, Table, Value, placeholder_op

TABLE = Table()
# For each of torch's functions, ONNX's operator, its attributes, and where torch has each of ONNX's gates.
KINDS: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "rnn_tanh": ("RNN", {}, [0]),
    "rnn_relu": ("RNN", {"activations": ["Relu"]}, [0]),
}


@placeholder_op
def recur(x: Tensor, states: list[Tensor], weights: list[Tensor], lengths: Tensor | None, kind: str) -> list[Tensor]:
    """One direction of one layer, from the first step on: the outputs of all steps, and then the last states."""
    return [x.new_empty((*x.shape[:2], states[0].shape[-1])), *(it.new_empty(it.shape) for it in states)]


@placeholder_op
def checked(x: Tensor, condition: Tensor, message: str) -> Tensor:
    return torch.empty_like(x)


@placeholder_op
def packed(x: Tensor, lengths: Tensor) -> list[Tensor]:
    """The two tensors of a packed sequence, which nothing may read."""
    return [x.new_empty((torch.library.get_ctx().new_dynamic_size(), *x.shape[2:])), lengths.new_empty(x.shape[:1])]


@TABLE.defines("tenure.recur")
def recurrence(call: Call, x: Value, states: Any, weights: Sequence[Value], lengths: Value | None, kind: str) -> Any:
    name, _, direction = kind.partition(" ")
    (operator, attributes, gates), width = KINDS[name], states[0].shape[-1]

    def in_order(stacked: Value) -> Value:
        first, *others = (stacked.slice(0, gate * width, (gate + 1) * width) for gate in gates)
        return first.op("Concat", *others, axis=0).reshape([1, *stacked.shape])

    inputs, recurrent, *biases = map(in_order, weights)
    bias = biases[0].op("Concat", biases[1], axis=1) if biases else None
    first = (it.reshape([1, *it.shape]) for it in states)
    results = x.results(
        1 + len(states), operator, inputs, recurrent, bias, lengths, *first, direction=direction, **attributes
    )
    return [results[0].reshape(call.shape), *(new.reshape(old.shape) for new, old in zip(results[1:], states))]


@TABLE.defines("tenure.checked")
def check(call: Call, x: Value, condition: Value, message: str) -> Value:
    condition.require(message)
    return x


@TABLE.defines("tenure.packed")
def refuse_packed(*_: Any) -> Any:
    raise TraceError("the number of packed rows depends on the lengths; compute before packing or after unpacking")


def layers(
    kind: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], lengths: Tensor | None, *settings: Any
) -> list[Tensor]:
    """Of `[step, row, feature]`: the outputs, and then the last states."""
    count, dropout, is_training, is_bidirectional = settings
    directions = ["forward", "reverse"] if is_bidirectional else ["forward"]
    each, last = len(weights) // count // len(directions), list[list[Tensor]]()
    for layer in range(count):
        x = F.dropout(x, dropout, is_training) if layer and dropout else x
        outputs = []
        for direction in directions:
            at = len(last)
            first, own = [it[at].to(weights[0].dtype) for it in states], list(weights[at * each : (at + 1) * each])
            output, *new = recur(x.to(weights[0].dtype), first, own, lengths, f"{kind} {direction}")
            outputs.append(output)
            last.append(new)
        x = torch.cat(outputs, -1)
    return [x, *(torch.stack(it) for it in zip(*last))]


class Recurrences(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        # By the `id` of its rows, a packed sequence: those, the steps with their padding, and the lengths.
        self._packed: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_pack_padded_sequence":
            return self._pack(*args)
        if name == "_pad_packed_sequence":
            return self._unpack(*args)
        if name not in KINDS or kwargs or not isinstance(args[3], bool):
            return func(*args, **(kwargs or {}))
        x, states, weights, _, *settings, is_batch_first = args
        states = states if name == "lstm" else [states]
        # ONNX has no projection, so torch writes such a layer out.
        if states[0].shape[-1] != states[-1].shape[-1]:
            return func(*args)
        y, *last = layers(name, x.transpose(0, 1) if is_batch_first else x, states, weights, None, *settings)
        return y.transpose(0, 1) if is_batch_first else y, *last

    def _pack(self, x: Tensor, lengths: Tensor, is_batch_first: bool) -> tuple[Tensor, ...]:
        x = x.transpose(0, 1) if is_batch_first else x
        lengths = checked(
            lengths, (lengths >= 1) & (lengths <= x.shape[0]), "a length is below 1 or beyond the padding"
        )
        rows, counts = packed(x, lengths)
        self._packed[id(rows)] = rows, x.clone(), lengths
        return rows, counts

    def _unpack(self, rows: Tensor, _: Tensor, is_batch_first: bool, fill: float, total: int) -> tuple[Tensor, Tensor]:
        if id(rows) not in self._packed:
            raise source.refusal(
                "the number of packed rows depends on the lengths\n"
                "  pack in `forward`, and compute with the rows before packing or after unpacking"
            )
        _, x, lengths = self._packed[id(rows)]
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if any(it.f_code is rnn.pad_packed_sequence.__code__ and it.f_locals["total_length"] is None for it in callers):
            message = "no sequence is as long as its padding; give pad_packed_sequence a total_length"
            lengths = checked(lengths, lengths.max() == x.shape[0], message)
        is_within = torch.arange(x.shape[0])[:, None] < lengths
        x = torch.where(is_within.reshape(*is_within.shape, *[1] * (x.ndim - 2)).to(x.device), x, x.new_full((), fill))
        x = F.pad(x, [0, 0] * (x.ndim - 1) + [0, total - x.shape[0]], value=fill)
        return x.transpose(0, 1) if is_batch_first else x, lengths


@contextlib.contextmanager
def packed_layers() -> Iterator[None]:
    """Has torch's recurrent layers run a packed sequence as a padded one."""
    with contextlib.ExitStack() as patches:
        for cls, forward in FORWARDS.items():
            patches.enter_context(patch.object(cls, "forward", forward))
        yield


def taking_packed(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        return on_packed(self, input, hx) if isinstance(input, rnn.PackedSequence) else plain(self, input, hx)

    return forward


FORWARDS = {cls: taking_packed(cls.forward) for cls in (nn.LSTM, nn.GRU, nn.RNN)}


def on_packed(layer: Any, sequence: rnn.PackedSequence, state: Any) -> Any:
    if layer.proj_size:
        raise source.refusal("an LSTM with `proj_size` cannot take a packed sequence\n  give it the padded one")
    x, lengths = padded(sequence)
    is_lstm, count = layer.mode == "LSTM", layer.num_layers * (1 + layer.bidirectional)
    if state is None:
        states = [x.new_zeros((count, x.shape[1], layer.hidden_size))] * (1 + is_lstm)
    else:
        state = layer.permute_hidden(state, sequence.sorted_indices)
        states = state if is_lstm else [state]
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    settings = layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    y, *last = layers(layer.mode.lower(), x, states, weights, lengths, *settings)
    state = layer.permute_hidden(tuple(last) if is_lstm else last[0], sequence.unsorted_indices)
    return packed_like(sequence, y, lengths), state


@torch.compiler.disable
def padded(sequence: rnn.PackedSequence) -> tuple[Tensor, Tensor]:
    """In the order of its own rows."""
    return torch._pad_packed_sequence(sequence.data, sequence.batch_sizes, False, 0.0, sequence.batch_sizes.shape[0])


@torch.compiler.disable
def packed_like(sequence: rnn.PackedSequence, x: Tensor, lengths: Tensor) -> rnn.PackedSequence:
    return sequence._replace(data=torch._pack_padded_sequence(x, lengths, False)[0])
