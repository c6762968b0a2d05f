"""Runs commands against one deadline."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent
# One command that hangs must leave time for the others.
LONGEST_SECONDS = 120

Settings = dict[str, str]


class Failed(Exception):
    pass


class Skipped(Exception):
    """This machine lacks what the task needs."""


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"exit status {self.status}\n{self.stdout}{self.stderr}".strip()

    def json(self) -> dict[str, Any]:
        """What a command that must succeed has printed."""
        if self.status != 0:
            raise Failed(str(self))
        return json.loads(self.stdout)


@dataclass
class Shell:
    deadline: float
    scratch: Path
    settings: Settings = field(default_factory=dict)

    def tenure(self, *arguments: object, settings: Settings | None = None) -> Result:
        return self.execute(KIT / "tenure", *arguments, "--json", settings=settings)

    def execute(self, *command: object, settings: Settings | None = None) -> Result:
        seconds = min(self.deadline - time.monotonic(), LONGEST_SECONDS)
        if seconds <= 0:
            raise OutOfTime
        # Pipes would have to be read to their end, which a process that is stuck in a driver never gives.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.scratch,
                env={**os.environ, **self.settings, **(settings or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            is_late = not ends_within(process, seconds)
            stdout.seek(0)
            stderr.seek(0)
            printed, logged = (file.read().decode(errors="replace") for file in (stdout, stderr))
        if is_late:
            raise OutOfTime(f"stopped after {seconds:.0f} s\n{printed}".strip())
        return Result(process.returncode, printed, logged)


def ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
        return True
    except subprocess.TimeoutExpired:
        return False
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
