"""A module, and its loss, as sources of traces."""

from __future__ import annotations

import dataclasses
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile, zip_longest
from typing import Any

import torch
from torch import nn

from .. import _trace
from .._arrays import LONG_NAMES
from .._dims import Sizing, Types
from .._nesting import Outline, constants, in_signature_order, reversed_dicts, with_constants
from ..errors import InputError, TraceError
from . import gradients, optimizer, source
from .exporting import home_of
from .holders import is_a
from .lower import Stored, lower
from .mirror import Mirror
from .observer import DRAW_OUTSIDE
from .reach import Seen
from .recipe import Recipe
from .recording import Job, Recording, record
from .stand_ins import can_stand_in
from .trace import Trace

LOSS_PREFIX = "(loss)"


@contextmanager
def collector_paused() -> Iterator[None]:
    """A trace makes objects by the million, which Python would search for cycles again and again."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


class Capture:
    """What the sources of one session share."""

    def __init__(self, module: nn.Module, loss: Callable[..., Any] | None, positional: int) -> None:
        """`positional` is the number of arguments that the example gives by position."""
        if not isinstance(module, nn.Module):
            raise InputError(f"a {type(module).__name__} is no model; give an nn.Module or the path of an ONNX file")
        self.module = self.inner = module
        while isinstance(self.inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
            self.inner = self.inner.module
        self.loss, self.mirror, self._positional = loss, Mirror(), positional
        parameters = inspect.signature(self.inner.forward).parameters.values()
        names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        self.positions = names + [f"input{position}" for position in range(len(names), positional)]
        # The names of the numbers and the integer tensors that have changed once, and are no longer compiled in.
        self.loose: set[str] = set()
        # Those of the tensors that a trace changes.
        self.changed: set[str] = set()
        self._first_dtype = self._weights_dtype()

    def call(self, given: dict[str, Any]) -> Any:
        leading = takewhile(given.__contains__, self.positions[: self._positional])
        return self.module(*[given.pop(name) for name in leading], **given)

    def owners(self) -> dict[str, nn.Module]:
        return {"": self.inner} | ({LOSS_PREFIX: self.loss} if isinstance(self.loss, nn.Module) else {})

    def named_tensors(self) -> dict[int, tuple[str, torch.Tensor]]:
        """By `id`."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, owner in self.owners().items():
            for name, tensor in (*owner.named_parameters(prefix), *owner.named_buffers(prefix)):
                found.setdefault(id(tensor), (name, tensor))
        return found

    def examples(self, types: Types) -> dict[str, torch.Tensor]:
        """Floats follow the weights: from NumPy's default of float64, and when the module is converted."""
        device = next((home_of(it) for _, it in self.named_tensors().values()), None)
        weights = self._weights_dtype()
        followers = dict.fromkeys((torch.float64, self._first_dtype), weights) if weights else {}
        dtypes = {name: getattr(torch, LONG_NAMES[it.dtype]) for name, it in types.items()}
        with torch.inference_mode(False):
            return {
                name: torch.empty(it.shape, dtype=followers.get(dtypes[name], dtypes[name]), device=device)
                for name, it in types.items()
            }

    def _weights_dtype(self) -> torch.dtype | None:
        return next((it.dtype for _, it in self.named_tensors().values() if it.is_floating_point()), None)


class Source(_trace.Source):
    recipe: Recipe | None = None

    def __init__(self, capture: Capture, roots: dict[str, Any]) -> None:
        self._capture, self._roots = capture, roots
        self._arguments: Outline = []
        # The guards watch this very dict.
        self._constants: dict[str, Any] = {}
        self._other_tensors = weakref.WeakValueDictionary[int, torch.Tensor]()

    def take(self, arguments: Outline) -> None:
        self._arguments = ["dict", in_signature_order(self._capture.positions, arguments[1])]
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        setting = {"(nesting)": sys.intern(str(with_constants(self._arguments, {}))), "(autocast)": autocast}
        self._constants.clear()
        self._constants.update(constants(self._arguments) | setting)

    def trace(self, sizing: Sizing) -> Trace:
        trace = None
        if self._capture.loose:
            # Code that cannot take a stand-in for a number gets the number, and a new trace when that changes.
            with suppress(TraceError):
                trace = self._traced(sizing, self._capture.loose)
        trace = trace or self._traced(sizing, set())
        # `forward` itself changes a number, so the next call would need another trace.
        if self._capture.loose >= trace.counters:
            return trace
        self._capture.loose |= trace.counters
        return self.trace(sizing)

    def _run(self, given: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _set_up(self) -> None:
        pass

    def _job(self, sizing: Sizing, loose: set[str], keeps_effects: bool = True) -> Job:
        capture = self._capture
        tensors = {identity: it for identity, (_, it) in capture.named_tensors().items()} | dict(self._other_tensors)
        layers = {
            id(it): name
            for prefix, owner in capture.owners().items()
            for name, it in owner.named_modules(prefix=prefix)
        }
        return Job(
            self._run,
            self._set_up,
            self.is_training,
            self._roots,
            self._constants,
            self._arguments,
            capture.examples(sizing.types),
            # An axis of 1 broadcasts, so what is traced for it holds for no other size.
            [place for dim in sizing.dims if dim.size_in(sizing.types) > 1 for place in dim.places],
            [it for it in tensors.values() if can_stand_in(it)],
            layers,
            loose,
            keeps_effects,
        )

    @collector_paused()
    def _traced(self, sizing: Sizing, loose: set[str], keeps_effects: bool = True) -> Trace:
        capture, job = self._capture, self._job(sizing, loose, keeps_effects)
        recording, exported = record(job)
        self._refuse_unless_repeatable(job, recording)
        self._check(recording)
        places = self._places(recording)
        names = {id(node.first): name for name, node in places.items()}
        self._other_tensors = weakref.WeakValueDictionary({id(it.first): it.first for it in places.values()})
        assigned = {node for node, _ in recording.effects.overwritten()}
        varying = capture.loose | capture.changed | {name for name, node in places.items() if node in assigned}
        stored = [Stored(names.get(id(it), ""), it, names.get(id(it)) in varying) for it in job.tensors]
        lowered = lower(
            exported, recording.exporter, sizing, list(recording.outputs), stored, is_training=self.is_training
        )
        capture.changed.update(lowered.graph.changed())
        recording.reach.settle(recording.observer.lines)
        return Trace(sizing, recording, lowered, places, self.recipe, capture.mirror, capture.loose)

    def _refuse_unless_repeatable(self, job: Job, recording: Recording) -> None:
        """Runs the Python again with plain numbers, where stand-ins, a clock or chance could have led it another way."""
        if recording.tape.entries or recording.observer.varying_line is not None:
            again = record(dataclasses.replace(job, loose=set()), is_rehearsal=True)[0]
            for first, second in zip_longest(recording.stand_ins.calls, again.stand_ins.calls):
                if str(first) != str(second):
                    raise TraceError(
                        "`forward` computes with a clock or a random number, which would be read only once, while "
                        f"tracing{recording.observer.varying_line or ''}\n  {DRAW_OUTSIDE}"
                    )

    def _check(self, recording: Recording) -> None:
        pass

    def _places(self, recording: Recording) -> dict[str, Seen]:
        """The script's tensors that the code has used, under the module's own names where it has some."""
        own, places = self._capture.named_tensors(), dict[str, Seen]()
        for identity, tensor in recording.stand_ins.used.items():
            if (node := recording.reach.objects.get(identity)) is None:
                raise TraceError(
                    f"`forward` comes by a tensor of shape {list(tensor.shape)} in a way that cannot be followed\n"
                    "  take it from an attribute or a variable"
                )
            name = own[identity][0] if identity in own else node.name
            while name in places:
                name += "_"
            places[name] = node
        return places


class Inference(Source):
    def __init__(self, capture: Capture, layers: list[str]) -> None:
        super().__init__(capture, {"": capture.module})
        self._layers = layers

    def frozen(self, trace: Any) -> Trace:
        if name := trace.state_in_python():
            raise TraceError(
                f"`forward` keeps state in `{name}`, and an artifact has no module to keep it in\n"
                "  change a buffer in place, or pass the state in and return it"
            )
        trace = trace if trace.is_plain else self._traced(trace.sizing, set(), keeps_effects=False)
        for name, value in trace.composed.items():
            raise TraceError(
                f"`{name}` is a {type(value).__name__}, and an artifact gives only arrays, numbers, and tuples, lists "
                "and dicts of them\n  leave it out of the result; for a language model's cache, give use_cache=False"
            )
        return trace

    def minds_order(self, trace: _trace.Trace) -> bool:
        arguments = self._arguments
        try:
            self.take(reversed_dicts(arguments))
            if str(self._arguments) == str(arguments):
                return False
            return not self._traced(trace.sizing, set(), keeps_effects=False).graph.computes_the_same_as(trace.graph)
        except TraceError:
            return True
        finally:
            self.take(arguments)

    def _set_up(self) -> None:
        self._capture.module.eval()

    def _run(self, given: dict[str, Any]) -> Any:
        seen: dict[str, Any] = {}

        def keeping(layer: str) -> Callable[..., None]:
            def hook(_module: nn.Module, _inputs: Any, output: Any) -> None:
                # A later layer may work in place.
                seen[layer] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, output)

            return hook

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(self._submodule(layer).register_forward_hook(keeping(layer)))
            output = self._capture.call(given)
        for layer in (it for it in self._layers if it not in seen):
            raise InputError(f"the module never calls `{layer}`; name another output")
        return seen[self._layers[0]] if len(self._layers) == 1 else seen or output

    def _submodule(self, layer: str) -> nn.Module:
        known = dict(self._capture.inner.named_modules(remove_duplicate=False))
        if layer not in known:
            children = ", ".join(name for name, _ in self._capture.inner.named_children())
            raise InputError(f"the module has no submodule `{layer}`; it has {children}")
        return known[layer]


class Step(Source):
    is_training = True

    def __init__(self, capture: Capture, recipe: Recipe, target_name: str, loss_name: str) -> None:
        super().__init__(capture, {"": capture.module, LOSS_PREFIX: capture.loss})
        self.recipe, self._target_name, self._loss_name = recipe, target_name, loss_name
        self._is_first = True
        loss = capture.loss.forward if isinstance(capture.loss, nn.Module) else capture.loss
        self._loss_needs_no_target = loss is not None and (inspect.isbuiltin(loss) or required_arguments(loss) == 1)

    def _run(self, given: dict[str, Any]) -> Any:
        target = given.pop(self._target_name)
        output = self._capture.call(given)
        with source.in_part(LOSS_PREFIX):
            loss = self._loss_of(output, target)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise TraceError(f"the loss must be a tensor of one float, not {found}; give a `loss` that takes a mean")
        return {self._loss_name: loss.reshape(()), "output": output}

    def _loss_of(self, output: Any, target: Any) -> Any:
        loss = self._capture.loss
        if loss is None:
            return output.get("loss") if isinstance(output, Mapping) else output
        return loss(output) if target is None and self._loss_needs_no_target else loss(output, target)

    def _check(self, recording: Recording) -> None:
        every = nn.modules.module
        gradients.refuse_hooks("every module", every._global_backward_hooks, every._global_backward_pre_hooks)
        for node in (it for it in recording.reach.nodes if is_a(it.first, nn.Module)):
            name = f"`{node.name}`" if node.name else "the module"
            gradients.refuse_hooks(name, node.first._backward_hooks, node.first._backward_pre_hooks)
        gradients.refuse_custom_functions([loss := recording.outputs[self._loss_name]])
        recording.differentiated = recording.stand_ins.originals(gradients.leaves(loss.grad_fn))
        # Later the script may replace a layer, whose weights PyTorch then leaves in the optimiser.
        if self._is_first:
            assert self.recipe
            optimizer.refuse_unknown(
                self.recipe.optimizer, self._capture.named_tensors().keys() | recording.stand_ins.used.keys()
            )
        self._is_first = False


def required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(it.default is it.empty and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD) for it in parameters)
