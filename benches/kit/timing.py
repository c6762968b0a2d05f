"""The jobs that are timed, and how Tenure and PyTorch are asked to run them."""

from __future__ import annotations

import json
import random
import shutil
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from commands import KIT, Failed, Shell, Skipped

SGD = ["--loss", "cross-entropy", "--optimizer", "sgd", "--momentum", "0.9"]
BUILTIN_NAMES = {"inception": "inception-regressor"}

Figures = dict[str, Any]


@dataclass
class Job:
    model: str
    batch: int
    runs: int
    trains: bool = False
    # The most that Tenure's time may be, over PyTorch's.
    target: float | None = None
    own: Figures = field(default_factory=dict)
    tuned: Figures = field(default_factory=dict)
    torch: Figures = field(default_factory=dict)
    kernels: list[Figures] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.model}, batch {self.batch}{', SGD step' * self.trains}"


def main_jobs(is_software: bool) -> list[Job]:
    batch, runs, quick_runs = (2, 3, 3) if is_software else (32, 20, 100)
    return [
        Job("resnet50", batch, runs, target=1.2),
        Job("resnet50", batch, runs, trains=True, target=1.5),
        Job("resnet50", 1, quick_runs, target=1.0),
    ]


def other_jobs(is_software: bool) -> list[Job]:
    runs = 3 if is_software else 20
    single = [Job(model, 1, runs) for model in ("vit_small", "resnet18", "mobilenet_v2", "vgg16")]
    batched = [] if is_software else [Job("vit_small", 32, runs)]
    return [*batched, *single, Job("inception", 16, runs)]


def bench(shell: Shell, job: Job, runs: int, *options: object) -> Figures:
    model, training = model_argument(job.model, shell.scratch), SGD if job.trains else []
    # Tuning neither reads nor changes the user's cache.
    settings = {"XDG_CACHE_HOME": str(shell.scratch)} if "--tune" in options else {}
    arguments = [model, "--batch", job.batch, "--runs", runs, *training, *options]
    return shell.tenure("bench", *arguments, settings=settings).json()


def model_argument(model: str, scratch: Path) -> str:
    graph = KIT / "models" / f"{model}.onnx"
    if not graph.exists():
        return BUILTIN_NAMES.get(model, model)
    if not (scratch / graph.name).exists():
        (scratch / f"{graph.name}.data").write_bytes(random_floats(int(graph.with_suffix(".size").read_text())))
        shutil.copy(graph, scratch)
    return graph.name


def random_floats(size: int) -> bytearray:
    """`size` bytes of f32, each of either sign and between 1/128 and 1/32."""
    floats = bytearray(random.Random(0).randbytes(size))
    sign_and_exponent = bytes(byte & 0x80 | 0x3C for byte in range(256))
    floats[3::4] = floats[3::4].translate(sign_and_exponent)
    return floats


def time_in_torch(shell: Shell, jobs: list[Job], is_software: bool) -> None:
    """All in one process, since importing torch takes longer than timing a job."""
    if not find_spec("torch"):
        raise Skipped(f"{sys.executable} has no torch")
    asked, answers = [[job.model, job.batch, job.trains, job.runs] for job in jobs], shell.scratch / "torch.jsonl"
    answers.write_text("")
    try:
        device = "cpu" if is_software else "best"
        result = shell.execute(sys.executable, KIT / "time_torch.py", device, json.dumps(asked), answers)
    finally:
        for job, line in zip(jobs, answers.read_text().splitlines()):
            job.torch = json.loads(line)
    if result.status != 0:
        raise Failed(str(result))
    if lacking := [job for job in jobs if "lacks" in job.torch]:
        models = ", ".join(dict.fromkeys(job.model for job in lacking))
        raise Skipped(f"{models}: {lacking[0].torch['lacks']}")
