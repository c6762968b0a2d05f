"""Has `torch.export` trace a function of flat tensors, in operators that `lower` takes."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.nn.parallel import DistributedDataParallel

from .._dims import Place
from ..errors import Error
from . import autograd, gradients, recurrent, source, varying
from .decomposing import decomposed


class Flat(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


class Exporter:
    def __init__(self, examples: Mapping[str, torch.Tensor], places: Sequence[Place], differentiates: bool) -> None:
        """The `places` are those of the examples' axes that are traced as symbols."""
        self._examples, self._places, self.differentiates = examples, places, differentiates
        self.guarding = varying.Guarding()
        self.symbols: dict[Place, Any] = {}
        self.shape_env: Any = None

    def export(
        self,
        function: Callable[[dict[str, torch.Tensor], Sequence[torch.Tensor]], tuple[torch.Tensor, ...]],
        stored: Sequence[torch.Tensor],
    ) -> ExportedProgram:
        """The function gets stand-ins for the examples and for the `stored` tensors."""

        def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            inputs = dict(zip(self._examples, tensors))
            sizes: dict[Place, Any] = {place: inputs[place[0]].shape[place[1]] for place in self._places}
            symbolic = {place: it.node for place, it in sizes.items() if isinstance(it, torch.SymInt)}
            # Before torch replaces one by another, or by a number.
            self.symbols = {place: it._expr for place, it in symbolic.items()}
            self.shape_env = next((it.shape_env for it in symbolic.values()), None)
            return function(inputs, tensors[len(inputs) :])

        sizes = [{axis: torch.export.Dim.AUTO for own, axis in self._places if own == name} for name in self._examples]
        dynamic = ((*sizes, *[None] * len(stored)),) if self._places else None
        with self._tracing(), patched_torch(self.differentiates), torch.set_grad_enabled(self.differentiates):
            examples = (*self._examples.values(), *stored)
            return torch.export.export(Flat(flat), examples, None, dynamic_shapes=dynamic, strict=False)

    @contextlib.contextmanager
    def respelling(self, stored: Iterable[torch.Tensor]) -> Iterator[None]:
        """For the function to enter. It writes what exporting would lose, or write out at length, in other operators."""
        with (
            torch.fx.traceback.preserve_node_meta(),
            self.guarding if self._places else contextlib.nullcontext(),
            gradients.ShowDataAccess(self.differentiates, stored),
            autograd.InnerGradients(self.differentiates),
            recurrent.Recurrences(),
        ):
            yield

    def decomposed(self, exported: ExportedProgram) -> ExportedProgram:
        # The types that were noted under the script's autocast must be found anew.
        has_its_types = not torch.is_autocast_enabled("cpu")
        with self._tracing(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            if self.differentiates:
                gradients.mark_stops(exported)
            return decomposed(exported, has_its_types)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            with self.guarding.patched() if self._places else contextlib.nullcontext(), torch.inference_mode(False):
                yield
        except Error:
            raise
        except Exception as error:
            raise source.untraceable(error) from error


def like(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory is never touched."""
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=home_of(tensor), requires_grad=tensor.requires_grad)


def home_of(tensor: torch.Tensor) -> torch.device:
    """A module without weights is traced as if it had some, since its code may make tensors on the CPU."""
    return torch.device("cpu") if tensor.is_meta else tensor.device


@contextlib.contextmanager
def patched_torch(differentiates: bool) -> Iterator[None]:
    def unwrapped(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if differentiates and isinstance(wrapper, DistributedDataParallel) and wrapper.process_group.size() > 1:
            raise source.refusal(
                "a step does not exchange gradients, so each rank of DistributedDataParallel would train alone\n"
                '  keep your own loop, with module.compile(backend="tenure") before you wrap the module'
            )
        return wrapper.module(*args, **kwargs)

    with (
        # Torch's transformers read a mask's values only to choose a faster kernel.
        patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, hint, *__: bool(hint)),
        # `source.NoteOrigins` keeps the one line that matters.
        patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
        # The error that it logs is raised too.
        patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        patch.object(nn.DataParallel, "forward", unwrapped),
        patch.object(DistributedDataParallel, "forward", unwrapped),
        autograd.own_gradients() if differentiates else contextlib.nullcontext(),
        recurrent.packed_layers(),
    ):
        yield
