"""The driver's own count of device memory, through reference/gpu-meter."""

import json
import sys

import pytest
from harness import MIB, ROOT, execute, metered


@pytest.mark.parametrize("model", ["inception-regressor", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_memory_is_as_planned_and_the_same_after_1000_runs(model):
    report, after_one = metered("bench", model, "--runs", 1)
    print(report["planned_bytes"], after_one)
    assert report["planned_bytes"] <= after_one["peak_bytes"] <= report["planned_bytes"] + 16 * MIB
    assert metered("bench", model, "--runs", 1000)[1] == after_one


RANDOM_LENGTHS = """
import json, random, sys, tenure, torch
from pathlib import Path
module, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(4, 300, 8)
optimizer, generator, resident = torch.optim.Adam(module.parameters()), random.Random(0), []
trainer = tenure.Trainer(module, (x, x), loss=torch.nn.MSELoss(), optimizer=optimizer, dims={"seq": (1, 300)})
for _ in range(int(sys.argv[1])):
    part = x[: generator.randint(1, 4), : generator.randint(1, 300)]
    trainer.step(part, part)
    resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096)
print(json.dumps(resident))
"""


@pytest.mark.slow
def test_memory_is_flat_over_1000_steps_of_random_lengths():
    def after(steps):
        result = execute(ROOT / "reference" / "gpu-meter", sys.executable, "-c", RANDOM_LENGTHS, steps)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), json.loads(result.stderr.splitlines()[-1]) | {
            "submissions": None,
            "drains": None,
        }

    (_, after_one), (resident, after_all) = after(1), after(1000)
    print(after_all, f"the host took {(max(resident) - resident[19]) / MIB:.1f} MiB more than after 20 steps")
    assert after_all == after_one
    assert max(resident) - resident[19] < 4 * MIB
