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


class Deferral(contextlib.AbstractContextManager["Deferral"]):
    """Holds signals back from `begin` on. Their handlers run when its block ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        # While it is set, the first plain Ctrl-C raises at once.
        self.allows_ctrl_c = False

    def begin(self) -> None:
        # Only the main thread runs handlers.
        numbers = SIGNALS if threading.current_thread() is threading.main_thread() else []
        # `signal`'s own functions try to make an enum of each handler, which takes most of their time.
        self._handlers = {number: it for number in numbers if callable(it := _signal.getsignal(number))}
        for number in self._handlers:
            _signal.signal(number, self._on_signal)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        # The frames hold this object, and the cycle would keep all the script's variables alive.
        pending, self._pending = self._pending, {}
        for number, frame in pending.items():
            self._handlers[number](number, frame)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.allows_ctrl_c and self._handlers[number] is signal.default_int_handler:
            self.allows_ctrl_c = False
            raise KeyboardInterrupt
        self._pending[number] = frame


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    with Deferral() as deferral:
        deferral.begin()
        yield
