#!/usr/bin/env python3
"""Checks and times Tenure on this machine's best adapter, and writes one report.

The exit status is 1 if a task failed, and 3 if none did but the time limit cut one.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import checks
from commands import KIT, Failed, OutOfTime, Shell, Skipped
from drivers import Meter, choose_adapter
from report import Outcome, Report, Status
from timing import Job, bench, main_jobs, other_jobs, time_in_torch

# For ending the last command, and writing the report.
SPARE_SECONDS = 5

Task = Callable[[], str | None]


class Survey:
    def __init__(self, shell: Shell, report: Report) -> None:
        self.shell, self.report, self.target = shell, report, "device"

    def tasks(self) -> Iterator[tuple[str, Task]]:
        """The most important first, since the time limit cuts the last."""
        yield "find the adapter", self.find_adapter
        if not self.report.adapter:
            return
        is_software = self.report.adapter["software"]
        main, others = main_jobs(is_software), other_jobs(is_software)
        self.report.jobs = main + others

        yield "measure the device", self.describe
        yield from self.for_each("time", self.time, main)
        yield "time the targets in PyTorch", partial(time_in_torch, self.shell, main, is_software)
        yield from self.for_each("profile", self.profile, main)
        yield from self.checks()
        yield from self.for_each("time", self.time, others)
        yield "time the other jobs in PyTorch", partial(time_in_torch, self.shell, others, is_software)
        yield from self.for_each("profile", self.profile, others[:1])
        # A software driver would take minutes over those modules, and over all variants of a large model's kernels.
        yield from self.suite([] if is_software else checks.SLOW_MODULES)
        yield from self.for_each("tune", self.tune, others[-1:] if is_software else main)

    def for_each(self, verb: str, action: Callable[[Job], None], jobs: list[Job]) -> Iterator[tuple[str, Task]]:
        return ((f"{verb} {job}", partial(action, job)) for job in jobs)

    def checks(self) -> Iterator[tuple[str, Task]]:
        for kind, target in [("forward", "device"), ("forward", "portable"), ("gradient", "device")]:
            yield f"check the {kind} cases, {target}", partial(checks.onnx_cases, self.shell, kind, target)
        for name, check in checks.FAULTS.items():
            yield f"fault: {name}", partial(self.inject, check)
        yield from self.suite(checks.KERNEL_MODULES + checks.RUNTIME_MODULES)

    def suite(self, modules: list[str]) -> Iterator[tuple[str, Task]]:
        return ((f"suite: {module}", partial(checks.suite_module, self.shell, module)) for module in modules)

    def find_adapter(self) -> str:
        adapter, settings = choose_adapter(self.shell)
        self.report.adapter = adapter
        self.shell.settings |= settings
        self.report.facts["Adapter"] = "{name} on {backend}, driver {driver}".format_map(adapter)
        self.report.facts["Vulkan loader"] = "the kit's" if settings else "the machine's"
        return adapter["name"]

    def describe(self) -> None:
        self.report.facts["The estimates' target"] = "assumed, since measuring failed"
        card, path = self.shell.tenure("devices", "--describe").json(), self.shell.scratch / "card.json"
        path.write_text(json.dumps(card))
        self.target = str(path)
        self.report.facts["The estimates' target"] = f"`{json.dumps(card)}`"

    def time(self, job: Job) -> None:
        job.own = bench(self.shell, job, job.runs, "--target", self.target)

    def profile(self, job: Job) -> None:
        runs = 1 if self.report.adapter["software"] else 5
        job.kernels = bench(self.shell, job, runs, "--target", self.target, "--profile")["kernels"]

    def tune(self, job: Job) -> None:
        job.tuned = bench(self.shell, job, job.runs, "--target", self.target, "--tune")

    def inject(self, check: Callable[[Meter], str]) -> str:
        return check(self.meter)

    @cached_property
    def meter(self) -> Meter:
        return Meter.around(self.report.adapter, self.shell)


def attempt(name: str, task: Task) -> Outcome:
    start = time.monotonic()
    try:
        status, detail = Status.PASSED, task() or ""
    except Failed as error:
        status, detail = Status.FAILED, str(error)
    except OutOfTime as error:
        status, detail = Status.CUT, str(error)
    except Skipped as error:
        status, detail = Status.SKIPPED, str(error)
    except (OSError, ValueError, KeyError) as error:
        status, detail = Status.FAILED, f"{error!r}\n{traceback.format_exc()}"
    return Outcome(name, status, time.monotonic() - start, detail)


def machine_facts() -> dict[str, str]:
    return {
        "Commit": (KIT / "commit").read_text().strip(),
        "Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "Host": f"{platform.platform()}, {os.cpu_count()} cores",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit; 8 by default")
    args = parser.parse_args()
    if not (KIT / "commit").exists():
        parser.error("this is not a kit; benches/gpu builds one")
    if args.report.is_dir() or not os.access(args.report.parent, os.W_OK):
        parser.error(f"cannot write {args.report}")
    # Leaving by an exception also ends the command that is running.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    deadline, report = time.monotonic() + 60 * args.minutes - SPARE_SECONDS, Report(machine_facts())
    report.write(args.report)
    with tempfile.TemporaryDirectory() as scratch:
        # Where this is unset, Mesa prints an error that means nothing here.
        shell = Shell(deadline, Path(scratch), {"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", scratch)})
        for name, task in Survey(shell, report).tasks():
            outcome = attempt(name, task) if time.monotonic() < deadline else Outcome(name, Status.CUT, 0, "")
            report.outcomes.append(outcome)
            report.write(args.report)
            print(f"{name}: {outcome.status.value}, {outcome.seconds:.0f} s", file=sys.stderr, flush=True)
    report.is_finished = True
    report.write(args.report)
    print(f"{report.summary()} The report is {args.report}")
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main())
