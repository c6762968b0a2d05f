"""The parts of benches/kit that a run on a software driver does not reach."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

sys.path.append(str(Path(__file__).resolve().parents[2] / "benches" / "kit"))

from commands import OutOfTime, Shell
from report import Outcome, Report, Status
from time_torch import model_and_image
from timing import main_jobs, random_floats


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_the_kits_resnets_are_torchvisions(name):
    own, theirs = model_and_image(name)[0], getattr(torchvision.models, name)()
    own.load_state_dict(dict(zip(own.state_dict(), theirs.state_dict().values(), strict=True)))
    x = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(own(x), theirs(x))


def test_made_up_weights_are_small_and_of_both_signs():
    weights = np.frombuffer(random_floats(4000), np.float32)
    assert 1 / 128 <= abs(weights).min() and abs(weights).max() < 1 / 32 and 400 < (weights > 0).sum() < 600


def test_a_command_that_hangs_is_stopped_at_the_deadline(tmp_path):
    start = time.monotonic()
    with pytest.raises(OutOfTime, match="begun"):
        Shell(start + 1, tmp_path).execute("sh", "-c", "echo begun; sleep 60 & sleep 60")
    assert time.monotonic() - start < 10


@pytest.mark.parametrize(
    ("is_software", "peer", "expected"),
    [
        (False, "a card", ["met", "met", "MISSED"]),
        (False, "the CPU", ["not judged"] * 3),
        (True, "a card", ["not judged"] * 3),
    ],
)
def test_targets_are_judged_only_between_gpus(is_software, peer, expected):
    report = Report({}, {"software": is_software}, main_jobs(is_software))
    for job in report.jobs:
        job.own, job.torch = {"median_ms": 11.0}, {"median_ms": 10.0, "device": peer}
    assert [report.verdict(job).partition(":")[0] for job in report.jobs] == expected


def test_failures_and_cuts_show_in_the_report_and_the_exit_status(tmp_path):
    report = Report({})
    for status, exit_status in [(Status.SKIPPED, 0), (Status.CUT, 3), (Status.FAILED, 1)]:
        report.outcomes.append(Outcome("a task", status, 1.0, "its output"))
        report.write(tmp_path / "report.md")
        assert report.exit_status() == exit_status
        assert f"| a task | {status.value} | 1.0 | its output |" in (tmp_path / "report.md").read_text()
