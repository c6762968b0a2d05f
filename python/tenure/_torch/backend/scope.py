"""What holds during a call of a compiled module: its program, Dynamo's settings, and that no layer runs on the CPU."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import callback_handler, eval_frame, trace_rules
from torch.utils._python_dispatch import TorchDispatchMode

from ..._choices import choices
from ..._progress import task
from ...errors import InputError, TraceError
from .. import recurrent, source
from .program import Program

OPTIONS = ("budget", "precision", "target", "device")
DYNAMO = {
    "allow_rnn": True,
    # Otherwise a module that counts its calls is compiled again for each.
    "allow_unspec_int_on_nn_module": True,
    # Beyond its limits Dynamo runs a frame on the CPU. It counts for all modules of one class together.
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
    # That would cut the module at each bucket of gradients.
    "optimize_ddp": False,
}
LAYERS = """addbmm addmm addmv baddbmm bmm mm mv _trilinear convolution embedding _embedding_bag mkldnn_rnn_layer
    native_batch_norm native_group_norm native_layer_norm _scaled_dot_product_flash_attention_for_cpu
    _native_multi_head_attention _transformer_encoder_layer_fwd"""
LAYER_OPERATORS = {getattr(torch.ops.aten, name) for name in LAYERS.split()}
TORCHS_LAYERS = source.TORCH / "nn" / "modules"


class Calls(threading.local):
    def __init__(self) -> None:
        # Of the compiled modules that this thread is in, the innermost last.
        self.programs: list[Program] = []
        self.dynamo_task = contextlib.ExitStack()


CALLS = Calls()


def present_program() -> Program:
    if not CALLS.programs:
        raise TraceError(f"the backend does not work with torch {torch.__version__}\n  install torch 2.16 or later")
    return CALLS.programs[-1]


class Scope:
    """One compiled module's. A copy of it has a program of its own."""

    def __init__(self, options: Mapping[str, Any], noted_in: dict[str, Any] | None = None) -> None:
        """`noted_in` are the attributes of the object from which torch copies it."""
        for name in options.keys() - set(OPTIONS):
            raise InputError(f"the backend has no option `{name}`; it has {', '.join(OPTIONS)}")
        self._options, self._program = dict(options), Program(choices(**options))
        self._noted_in = {} if noted_in is None else noted_in
        self._settings = torch._dynamo.config._make_closure_patcher(**DYNAMO)  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (self._options,)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        # Dynamo's caches keep that object for ever, and the device's memory must go with the module.
        self._noted_in.pop("backend_ctx_ctor", None)
        with contextlib.ExitStack() as stack:
            stack.callback(self._settings())
            stack.enter_context(PATCHES)
            # Dynamo notes the dispatcher's keys with this mode on, and sets them again after it is off.
            stack.callback(torch._C._dynamo_save_local_dispatch_key_set)
            stack.enter_context(NoLayersOnTheCpu())
            stack.callback(torch._C._dynamo_restore_local_dispatch_key_set)
            self._program.count_call()
            CALLS.programs.append(self._program)
            stack.callback(CALLS.programs.pop)
            yield


class Patches(contextlib.AbstractContextManager[None]):
    """They last while any thread is in a compiled module."""

    def __init__(self) -> None:
        self._lock, self._count, self._stack = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._count += 1
            if self._count == 1:
                self._stack.enter_context(recurrent.packed_layers())
                self._stack.enter_context(patch.object(trace_rules, "check", is_skipped))
                callback_handler.start_callbacks.append(on_dynamo_start)
                callback_handler.end_callbacks.append(on_dynamo_end)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._count -= 1
            if self._count == 0:
                self._stack.close()
                callback_handler.start_callbacks.remove(on_dynamo_start)
                callback_handler.end_callbacks.remove(on_dynamo_end)


PATCHES = Patches()


def is_skipped(code: Any, *args: Any, usual: Any = trace_rules.check, **kwargs: Any) -> bool:
    """Where Dynamo gives up a frame, as one with a graph break in a loop, it is to take each layer that this calls."""
    is_layer = inspect.iscode(code) and code.co_name == "forward" and Path(code.co_filename).parent == TORCHS_LAYERS
    return not (is_layer and CALLS.programs) and usual(code, *args, **kwargs)


def on_dynamo_start(_: object) -> None:
    if CALLS.programs:
        CALLS.dynamo_task.enter_context(task("reading the module's Python"))


def on_dynamo_end(_: object) -> None:
    CALLS.dynamo_task.close()


class NoLayersOnTheCpu(TorchDispatchMode):
    """It sees what runs between the pieces."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) in LAYER_OPERATORS:
            if not is_left_to_torch():
                raise source.refusal(
                    f"{func} would run outside the device, since torch.compile gave up the code around it\n"
                    "  after a graph break in a loop or in a `try`, move this line into a function of its own; "
                    "TORCH_LOGS=graph_breaks shows the breaks. To leave it to PyTorch, use torch.compiler.disable"
                )
            warnings.warn(source.located(f"{func} runs in PyTorch, under torch.compiler.disable"), stacklevel=1)
        return func(*args, **(kwargs or {}))


def is_left_to_torch() -> bool:
    """Whether the script's code that is running was called through `torch.compiler.disable`."""
    is_past_own = False
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        if code.co_filename == eval_frame.__file__ and code.co_name == "compile_wrapper":
            break
        if code.co_filename == eval_frame.__file__ and code.co_name == "_fn":
            # The first is that around this mode.
            if is_past_own:
                return True
            is_past_own = True
    return False
