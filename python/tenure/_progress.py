"""Says on stderr what is going on, once that has taken more than two seconds."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 2.0
# Between two lines about one task.
REMINDER_SECONDS = 10.0

_thread = threading.local()


class Report:
    """Of a task and those within it. It writes whole lines, which suit a log and leave a script's own bars alone."""

    def __init__(self) -> None:
        self.tasks: list[str] = []
        # How far the innermost task has come.
        self.count = ""
        self._start, self._has_ended, self._has_spoken = time.monotonic(), threading.Event(), False
        self._speaker = threading.Thread(target=self._speak, daemon=True)
        self._speaker.start()

    def end(self, has_succeeded: bool) -> None:
        self._has_ended.set()
        self._speaker.join()
        if self._has_spoken and has_succeeded:
            self._say("done")

    def _speak(self) -> None:
        said, said_at, pause = None, 0.0, QUIET_SECONDS
        while not self._has_ended.wait(pause):
            pause = 0.5
            for task in self.tasks[-1:]:
                if task != said or time.monotonic() - said_at > REMINDER_SECONDS:
                    said, said_at = task, time.monotonic()
                    self._say(task + self.count)

    def _say(self, text: str) -> None:
        self._has_spoken = True
        print(f"tenure: {text} ({time.monotonic() - self._start:.0f} s)", file=sys.stderr, flush=True)


@contextlib.contextmanager
def task(name: str) -> Iterator[Report]:
    """The two seconds count from the start of the outermost task."""
    report = _thread.report = getattr(_thread, "report", None) or Report()
    report.tasks.append(name)
    has_succeeded = False
    try:
        yield report
        has_succeeded = True
    finally:
        report.tasks.pop()
        if not report.tasks:
            _thread.report = None
            report.end(has_succeeded)
