"""A run on the device as a node of PyTorch's autograd."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ... import _native
from ..._arrays import Packed, pack, unpack
from ..._trace import Values
from ...errors import TraceError
from .program import Program
from .stage import GRADIENT, Stage

TWICE = (
    "Trying to backward through the graph a second time, after its saved values have been freed. "
    "Specify retain_graph=True if you need to."
)


@dataclasses.dataclass
class Run:
    """All that a stage computes with, as it was. So it can be computed again, with the same random numbers."""

    program: Program
    stage: Stage
    snapshot: _native.Snapshot
    inputs: Values
    # The results that have a gradient.
    differentiable: Collection[str]
    # Those that got one last time, and so are likely to again. All runs of a stage share this list.
    expected: list[str]
    device: torch.device
    # The results from which others are computed. Autograd sees only the part of their gradient that comes from outside.
    inner: Collection[str] = ()
    # Of a backward stage: what its forward pass left in the arena is known by this.
    token: object = dataclasses.field(default_factory=object)

    def results(self) -> list[torch.Tensor]:
        like = torch.empty(0, device=self.device)
        outputs = self._in_halves() or self.program.run(self.stage, self.snapshot, self.inputs)
        return [unpack(outputs[name], like) for name in self.stage.results]

    def backward(self, gradients: Mapping[str, torch.Tensor], is_kept: bool) -> Run:
        stage, self.expected[:] = self.stage.backward(gradients), gradients
        inputs = [(name, kept(it) if is_kept else pack(it)) for name, it in zip(stage.seeds, gradients.values())]
        return Run(
            self.program, stage, self.snapshot, self.inputs + inputs, stage.results, [], self.device, token=self.token
        )

    def _in_halves(self) -> dict[str, Packed] | None:
        """Without computing the forward pass twice, where that can be."""
        if seeds := self.stage.seeds:
            return self.program.resume(self.stage, self.inputs[-len(seeds) :], self.token)
        if self.expected and (backward := self.stage.backward(self.expected)).results:
            return self.program.begin(backward, self.snapshot, self.inputs, self.token)
        return None


def kept(tensor: torch.Tensor) -> Packed:
    elements, dtype = pack(tensor)
    return elements.copy(), dtype


class OnDevice(torch.autograd.Function):
    """It takes a run, and the tensors that its stage's `wrt` stand for."""

    @staticmethod
    def forward(ctx: Any, run: Run, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = run.results()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(it for name, it in zip(run.stage.results, results) if name not in run.differentiable)
        )
        # Saving the tensors would forbid changing them, which the run has no reason to.
        ctx.held = run, tensors, [it.grad_fn for it in tensors]
        ctx.inner = weakref.WeakValueDictionary(
            {name: it for name, it in zip(run.stage.results, results) if name in run.inner}
        )
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(it is None for it in gradients):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.held is None:
            raise RuntimeError(TWICE)
        (run, tensors, histories), is_differentiated = ctx.held, torch.is_grad_enabled()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.held = None
        given = {name: it for name, it in zip(run.stage.results, gradients) if it is not None}
        for name, result in ctx.inner.items():
            if given.keys() - {name} and (result.retains_grad or result._backward_hooks):
                raise TraceError(
                    "the script asks for the gradient of a result from which the module computes another on the device\n"
                    "  put torch._dynamo.graph_break() between the two"
                )
        if is_differentiated and any(it.grad_fn is not earlier for it, earlier in zip(tensors, histories)):
            raise RuntimeError("an input of a compiled module has been modified by an inplace operation; clone it")
        found = {}
        with _disable_current_modes():
            if (backward := run.backward(given, is_differentiated)).stage.results:
                results = (
                    OnDevice.apply(backward, *tensors, *given.values()) if is_differentiated else backward.results()
                )
                found = dict(zip(backward.stage.results, results))
        return None, *(found.get(GRADIENT + name) for name in run.stage.wrt)
