"""What has been found so far, as Markdown."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from drivers import Adapter
from timing import Figures, Job

SLOWEST_KERNELS = 15
DETAIL_LINES = 60


class Status(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    CUT = "cut by the time limit"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Outcome:
    task: str
    status: Status
    seconds: float
    detail: str


@dataclass
class Report:
    facts: dict[str, str]
    adapter: Adapter = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    is_finished: bool = False

    def having(self, status: Status) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    def exit_status(self) -> int:
        return 1 if self.having(Status.FAILED) else 3 if self.having(Status.CUT) else 0

    def summary(self) -> str:
        counts = ", ".join(f"{len(self.having(status))} {status.value.lower()}" for status in Status)
        seconds = sum(outcome.seconds for outcome in self.outcomes)
        return (
            f"{'Tasks' if self.is_finished else 'The run is unfinished. Tasks so far'}: {counts}, in {seconds:.0f} s."
        )

    def write(self, path: Path) -> None:
        parts = [self.heading(), self.targets(), self.times(), self.tasks(), self.problems(), self.profiles()]
        partial = path.with_name(f"{path.name}.part")
        partial.write_text("\n\n".join(block for part in parts for block in part) + "\n", encoding="utf-8")
        os.replace(partial, path)

    def heading(self) -> list[str]:
        blocks = ["# Tenure's GPU report", f"**{self.summary()}**"]
        if self.adapter.get("software"):
            blocks.append("**This is a software driver. Batches are small, and no time here is that of a GPU.**")
        peer = next((job.torch for job in self.jobs if "version" in job.torch), None)
        facts = self.facts | {"PyTorch": f"{peer['version']} on {peer['device']}" if peer else "not timed"}
        return [*blocks, "\n".join(f"- {name}: {value}" for name, value in facts.items())]

    def targets(self) -> list[str]:
        rows = [
            [job, f"{job.target} or less", ratio(job.own, job.torch), self.verdict(job), ratio(job.tuned, job.torch)]
            for job in self.jobs
            if job.target
        ]
        columns = ["Job", "Target", "Measured", "Verdict", "With --tune"]
        return ["## Targets", "Tenure's time over that of eager PyTorch without TF32.", table(columns, rows)]

    def verdict(self, job: Job) -> str:
        if not (job.target and job.own and "median_ms" in job.torch):
            return "not judged: a time is missing"
        if self.adapter["software"] or job.torch["device"] == "the CPU":
            return "not judged: both must run on a GPU"
        return "met" if job.own["median_ms"] <= job.target * job.torch["median_ms"] else "MISSED"

    def times(self) -> list[str]:
        columns = ["Job", "Runs", "Tenure", "Estimate", "Fastest", "With --tune", "PyTorch", "Tenure / PyTorch"]
        rows = [
            [
                job,
                job.runs,
                *(figure(job.own, key) for key in ("median_ms", "estimated_ms", "fastest_ms")),
                figure(job.tuned, "median_ms"),
                figure(job.torch, "median_ms"),
                ratio(job.own, job.torch),
                figure(job.own, "first_result_s"),
                figure(job.own, "planned_bytes", 2**20),
            ]
            for job in self.jobs
        ]
        legend = "Medians in ms, from host array in to host array out, in f32 and with random weights."
        return ["## Times", legend, table([*columns, "First result, s", "Planned MiB"], rows)]

    def tasks(self) -> list[str]:
        rows = [[it.task, it.status.value, f"{it.seconds:.1f}", it.detail.partition("\n")[0]] for it in self.outcomes]
        return ["## Tasks", table(["Task", "Result", "Seconds", "Detail"], rows)]

    def problems(self) -> list[str]:
        blocks = []
        for outcome in self.having(Status.FAILED) + self.having(Status.CUT):
            if outcome.detail:
                blocks += [f"### {outcome.task}: {outcome.status.value}", f"````\n{shortened(outcome.detail)}\n````"]
        return ["## Problems", *blocks] if blocks else []

    def profiles(self) -> list[str]:
        blocks = [block for job in self.jobs if job.kernels for block in profile(job)]
        legend = "Each kernel is timed alone, without --tune. A product is batches x rows x columns x taps x depth."
        return ["## The slowest kernels", legend, *blocks] if blocks else []


def profile(job: Job) -> list[str]:
    products = [kernel for kernel in job.kernels if kernel["product"]]
    others = [kernel for kernel in job.kernels if not kernel["product"]]
    # A network repeats its layers, so one slow shape may hide in many rows.
    groups: dict[object, list[Figures]] = {}
    for kernel in job.kernels:
        groups.setdefault((shape(kernel), kernel["flops"], kernel["bytes"]), []).append(kernel)
    slowest = sorted(groups.values(), key=lambda group: total(group, "ms"), reverse=True)[:SLOWEST_KERNELS]
    rows = [
        ["**all products**", "", *rates(products)],
        ["**all others**", "", *rates(others)],
        *([group[0]["layer"], shape(group[0]), *rates(group)] for group in slowest),
    ]
    return [
        f"### {job}",
        table(["Slowest layer of its size", "Product", "Kernels", "ms in all", "GFLOP/s", "GB/s"], rows),
    ]


def shape(kernel: Figures) -> str:
    return "x".join(str(size) for size in (kernel["product"] or {}).values())


def total(kernels: list[Figures], key: str) -> float:
    return sum(kernel[key] for kernel in kernels)


def rates(kernels: list[Figures]) -> list[object]:
    ms = total(kernels, "ms")
    billions_per_second = (total(kernels, key) / max(1e6 * ms, 1) for key in ("flops", "bytes"))
    return [len(kernels), f"{ms:.3f}", *(f"{rate:.1f}" if rate else "" for rate in billions_per_second)]


def figure(figures: Figures, key: str, unit: int = 1) -> str:
    return f"{figures[key] / unit:.2f}" if key in figures else "-"


def ratio(own: Figures, peer: Figures) -> str:
    return f"{own['median_ms'] / peer['median_ms']:.2f}" if own and "median_ms" in peer else "-"


def shortened(text: str) -> str:
    lines, half = [line[:2000] for line in text.splitlines()], DETAIL_LINES // 2
    return "\n".join(lines if len(lines) <= DETAIL_LINES else [*lines[:half], "...", *lines[-half:]])


def table(columns: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in line)} |" for line in lines)
