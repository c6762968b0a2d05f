"""Each check returns what it has shown, or raises."""

from __future__ import annotations

import re

from commands import KIT, Failed, Result, Shell, Skipped
from drivers import Meter

# The modules of tests/suite that depend on the device and read nothing from a checkout.
KERNEL_MODULES = [
    "kernels",
    "products",
    "joined",
    "attention",
    "winograd",
    "matrices",
    "drivers",
    "scalars",
    "precision",
]
RUNTIME_MODULES = ["executor", "regions"]
# These translate hundreds of shaders.
SLOW_MODULES = ["training", "gradients", "random_graphs"]
SMALL_JOB = ["bench", KIT / "models" / "tiny.onnx", "--runs", 2, "--shape", "3x3x4x4"]
# Its input alone takes 96 MiB.
LARGE_JOB = ["bench", KIT / "models" / "tiny.onnx", "--runs", 1, "--shape", "32x3x512x512"]
SCARCE_BYTES = 64 << 20


def suite_module(shell: Shell, module: str) -> str:
    listed = shell.execute(KIT / "suite", "--list")
    if listed.status != 0:
        raise Failed(str(listed))
    # As a filter, the name would also select other modules' tests.
    tests = re.findall(rf"^({module}::\S+): test$", listed.stdout, re.MULTILINE)
    if not tests:
        raise Skipped("this build's suite has no such module")
    result = shell.execute(KIT / "suite", "--exact", *tests)
    passed = re.search(r"test result: ok\. (\d+) passed", result.stdout)
    if result.status != 0 or not passed:
        raise Failed(str(result))
    return f"{passed[1]} of {len(tests)} tests"


def onnx_cases(shell: Shell, kind: str, target: str) -> str:
    return f"{shell.tenure('check', KIT / 'cases' / kind, '--target', target).json()['passed']} cases"


def expect_refusal(result: Result, message: str, fault: str) -> None:
    if result.status != 1 or "panicked" in result.stderr or not re.search(message, result.stderr):
        raise Failed(f"{fault} should give exit status 1 and `{message}`, but gave {result}")


def lost_device(meter: Meter) -> str:
    points = spread(meter.submissions(*SMALL_JOB))
    for point in points:
        result = meter.tenure(*SMALL_JOB, lose_after=point - 1)
        expect_refusal(result, "was lost|cannot open", f"a loss at submission {point}")
    return f"reported at {len(points)} points of a job"


def dropped_work(meter: Meter) -> str:
    points = spread(meter.submissions(*SMALL_JOB))
    for point in points:
        expect_refusal(meter.tenure(*SMALL_JOB, drop=point), "was lost", f"dropping submission {point}")
    return f"reported at {len(points)} points of a job"


def spread(count: int) -> list[int]:
    return sorted({1, (count + 1) // 2, count})


def scarce_memory(meter: Meter, limit: str) -> str:
    fault = {limit: SCARCE_BYTES}
    expect_refusal(meter.tenure(*LARGE_JOB, **fault), "out of memory: the plan needs", "too little memory")
    meter.tenure(*LARGE_JOB, "--budget", "16MiB", **fault).json()
    return "refused, and runs with --budget"


def zero_timestamps(meter: Meter) -> str:
    kernels = meter.tenure(*SMALL_JOB, "--profile", zero_timestamps=1).json()["kernels"]
    if not all(kernel["ms"] > 0 for kernel in kernels):
        raise Failed(f"a kernel took no time: {kernels}")
    return "kernels are still timed"


FAULTS = {
    "a lost device": lost_device,
    "work that is dropped silently": dropped_work,
    "allocations that fail": lambda meter: scarce_memory(meter, "cap"),
    "a small memory budget from the system": lambda meter: scarce_memory(meter, "grant"),
    "timestamps of zero": zero_timestamps,
}
