"""Runs a module, and its loss, under `torch.export`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from .. import _native
from .._arrays import LONG_NAMES, Packed, pack
from .._dims import Types
from .._entry import Trace
from .._nesting import Outline, put_together, take_apart
from ..errors import Error, InputError, TraceError
from . import gradients, source, state
from .lower import decompositions, layer_name, lower


class Root(nn.Module):
    """What is exported: a function of flat tensors, which owns the module and the loss."""

    def __init__(self, owned: Mapping[str, nn.Module], function: Callable[..., Any]) -> None:
        super().__init__()
        self.owned, self.function = nn.ModuleDict(owned), function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


class Capture:
    """A module as it is now. It is traced again for each new shape, but its weights are read only once."""

    def __init__(self, module: nn.Module, loss: Callable[..., Any] | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"a {type(module).__name__} is no model; give an nn.Module or the path of an ONNX file")
        while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        self.module, self._loss = module, loss
        self._owned = {"module": module} | ({"loss": loss} if isinstance(loss, nn.Module) else {})
        self._modes = {part: part.training for owner in self._owned.values() for part in owner.modules()}
        self.tensors: dict[str, torch.Tensor] = {}
        self.names: dict[int, str] = {}
        for owner, prefix in zip(self._owned.values(), ("", "(loss).")):
            for name, tensor in (*owner.named_parameters(), *owner.named_buffers()):
                self.tensors[self.names.setdefault(id(tensor), prefix + name)] = tensor
        # The buffers and parameters that a forward pass changes.
        self.changed: set[str] = set()
        self._seed = torch.initial_seed()

    def positions(self, given: int) -> list[str]:
        """The names of `forward`'s positional arguments, of which there are at least `given`."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        return names + [f"input{position}" for position in range(len(names), given)]

    def weights(self) -> list[tuple[str, Packed]]:
        return [(name, pack(tensor)) for name, tensor in self.tensors.items()]

    def inference(self, arguments: Outline, positional: int, layers: list[str]) -> Trace:
        known = dict(self.module.named_modules())
        for layer in (it for it in layers if it not in known):
            children = ", ".join(name for name, _ in self.module.named_children())
            raise InputError(f"the module has no submodule `{layer}`; it has {children}")

        def forward(given: dict[str, Any]) -> Any:
            seen: dict[str, Any] = {}

            def keeping(layer: str) -> Callable[..., None]:
                def hook(_module: nn.Module, _inputs: Any, output: Any) -> None:
                    # A later layer may work in place.
                    seen[layer] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, output)

                return hook

            with ExitStack() as hooks:
                for layer in layers:
                    hooks.enter_context(known[layer].register_forward_hook(keeping(layer)))
                output = self._call(given, positional)
            for layer in (it for it in layers if it not in seen):
                raise InputError(f"the module never calls `{layer}`; name another output")
            return seen[layers[0]] if len(layers) == 1 else seen or output

        return lambda types: self._trace(forward, arguments, types, is_training=False)

    def training(self, arguments: Outline, positional: int, target_name: str) -> Trace:
        def forward(given: dict[str, Any]) -> Any:
            target = given.pop(target_name)
            output = self._call(given, positional)
            loss = self._loss_of(output, target)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
                found = f"of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                raise TraceError(
                    f"the loss must be a tensor of one float, not {found}; give a `loss` that takes a mean"
                )
            gradients.refuse_custom_functions(loss)
            return {"loss": loss.reshape(()), "output": output}

        return lambda types: self._trace(forward, arguments, types, is_training=True)

    def _loss_of(self, output: Any, target: Any) -> Any:
        if self._loss is None:
            return output.get("loss") if isinstance(output, Mapping) else output
        function = self._loss.forward if isinstance(self._loss, nn.Module) else self._loss
        if target is None and (inspect.isbuiltin(function) or required_arguments(function) == 1):
            return self._loss(output)
        return self._loss(output, target)

    def _call(self, given: dict[str, Any], positional: int) -> Any:
        args = [given.pop(name) for name in self.positions(positional)[:positional]]
        return self.module(*args, **given)

    def _trace(
        self, forward: Callable[[dict[str, Any]], Any], arguments: Outline, types: Types, is_training: bool
    ) -> tuple[_native.Graph, Outline]:
        results: Outline = []
        outputs: dict[str, Any] = {}

        def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            outputs.clear()
            # The module may work on its inputs in place.
            given = put_together(arguments, {name: tensor.clone() for name, tensor in zip(types, tensors)})
            showing = gradients.ShowDataAccess(is_training, state.tensors_of(root).values())
            following = state.following(root, real, is_training)
            with torch.fx.traceback.preserve_node_meta(), source.NoteLines(), showing, following:
                results[:] = take_apart(forward(dict(given)), "", outputs)
                # One may be a buffer that is about to get its new value.
                return tuple(output.clone() for output in outputs.values())

        device = next(iter(self.tensors.values()), torch.empty(0)).device
        example = tuple(torch.empty(it.shape, dtype=self._dtype(it.dtype), device=device) for it in types.values())
        root = Root(self._owned, flat)
        real = state.tensors_of(root)
        # Torch's transformers read a mask's values only to choose a faster kernel.
        unread_masks = patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, hint, *__: bool(hint))
        try:
            with self._as_captured(is_training), unread_masks, torch.inference_mode(False), torch.enable_grad():
                exported = torch.export.export(root, example, strict=False)
                if is_training:
                    gradients.mark_stops(exported)
                exported = exported.run_decompositions(decompositions())
        except Error:
            raise
        except Exception as error:
            raise source.untraceable(error) from error
        if is_training:
            held = {layer_name(path): it for path, it in exported.constants.items() if isinstance(it, torch.Tensor)}
            state.refuse_shared_memory(self.tensors | held)
        owned = dict((*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)))
        named = {path: (self.names[id(tensor)], tensor) for path, tensor in owned.items() if id(tensor) in self.names}
        return lower(exported, types, list(outputs), named, self.changed, is_training, self._seed), results

    def _dtype(self, name: str) -> torch.dtype:
        """NumPy's default of float64 becomes what the weights are."""
        floats = (tensor.dtype for tensor in self.tensors.values() if tensor.is_floating_point())
        return next(floats, torch.float64) if name == "f64" else getattr(torch, LONG_NAMES[name])

    @contextmanager
    def _as_captured(self, is_training: bool) -> Iterator[None]:
        present = {part: part.training for owner in self._owned.values() for part in owner.modules()}
        if list(present) != list(self._modes):
            raise InputError("the module's layers have changed since it was compiled; compile it again")
        try:
            for part, mode in self._modes.items():
                part.training = mode and is_training
            yield
        finally:
            for part, mode in present.items():
                part.training = mode


def required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(it.default is it.empty and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD) for it in parameters)
