"""Keeps signals' handlers from running while a script's tensors and the device's are half brought into step."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Ctrl-C, and those by which a scheduler or a timer ends a job. Their handlers raise, or save a checkpoint.
NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


class Deferral:
    def __init__(self, handlers: dict[int, Any]) -> None:
        self.handlers = handlers
        self.pending: dict[int, FrameType | None] = {}
        # While it is set, the first plain Ctrl-C raises at once.
        self.allows_ctrl_c = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.allows_ctrl_c and self.handlers[number] is signal.default_int_handler:
            self.allows_ctrl_c = False
            raise KeyboardInterrupt
        self.pending[number] = frame


@contextlib.contextmanager
def signals_deferred() -> Iterator[Deferral]:
    """The handlers run when the block ends."""
    # Only the main thread runs handlers.
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else []
    # `signal`'s own functions try to make an enum of each handler, which takes most of their time.
    deferral = Deferral({number: it for number in numbers if callable(it := _signal.getsignal(number))})
    try:
        for number in deferral.handlers:
            _signal.signal(number, deferral)
        yield deferral
    finally:
        for number, handler in deferral.handlers.items():
            _signal.signal(number, handler)
        for number, frame in deferral.pending.items():
            deferral.handlers[number](number, frame)
