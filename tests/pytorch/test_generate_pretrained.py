"""SmolLM2-135M-Instruct: its tokens beside transformers', and its memory by the driver's count."""

import json
import sys

import pytest
import tenure
import torch
import transformers
from harness import MIB, ROOT, execute, under_meter
from harness import tenure as command
from language_models import SMOL, chat_ids, greedy

MODEL = f"hf:{SMOL}"
PROMPTS = [
    "What is the capital of France?",
    "Привет! Как дела? Расскажи о Москве.",
    "请用中文介绍一下北京。",
    "مرحبا، ما هي عاصمة مصر؟",
    "नमस्ते, भारत की राजधानी क्या है?",
    "Repeat these: 🙂🦀 naïve café\n\tdef f(x):  return 12345",
    "Summarise: " + "The tide rises twice a day, and the boats go out with it. " * 25,
]
slow = pytest.mark.slow


def metered(*options, cap):
    result = under_meter("generate", MODEL, *options, meter=["--cap", cap])
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), json.loads(result.stderr.splitlines()[-1])


@pytest.mark.parametrize(("prompts", "count"), [(PROMPTS[1:3], 10), pytest.param(PROMPTS, 48, marks=slow)])
def test_greedy_tokens_and_their_text_are_transformers(prompts, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(SMOL), tenure.Generator(MODEL)
    assert [generator.tokens(prompt) for prompt in PROMPTS] == [chat_ids(tokenizer, prompt) for prompt in PROMPTS]
    for prompt in prompts:
        reply, expected = (
            generator.generate(prompt, max_tokens=count),
            greedy(model, chat_ids(tokenizer, prompt), count),
        )
        assert "".join(reply) == tokenizer.decode(expected, skip_special_tokens=True) and reply.tokens == expected


def test_its_plans_meet_their_figures():
    plain, packed = command("plan", MODEL), command("plan", MODEL, "--precision", "q4", "--budget", "144MiB")
    assert plain["weight_bytes"] < 2.01 * 134_515_008
    assert packed["streamed_bytes"] == 0 and packed["cache_bytes"] == 45 * MIB
    assert max(plain["dispatches"], packed["dispatches"]) <= 8 * 30


@slow
def test_it_runs_in_4_bits_within_144_mib_and_streamed_within_64():
    options = [PROMPTS[-1], "--precision", "q4", "--max-tokens", 8, "--budget"]
    (resident, counts), (streamed, streamed_counts) = (
        metered(*options, "144MiB", cap=144),
        metered(*options, "55MiB", cap=64),
    )
    print(resident["planned_bytes"] / MIB, counts, streamed["planned_bytes"] / MIB, streamed_counts)
    assert resident["tokens"] == streamed["tokens"] and len(resident["tokens"]) == 8


@slow
def test_a_token_drains_a_portable_plan_once():
    options = ["Once upon a time", "--raw", "--precision", "q4", "--target", "portable", "--max-tokens"]
    (_, few), (reply, more) = metered(*options, 2, cap=144), metered(*options, 5, cap=144)
    assert len(reply["tokens"]) == 5 and more["drains"] - few["drains"] == 3


COUNTING = """
import json, sys, tenure
from pathlib import Path
reply = tenure.generate(sys.argv[1], "1, 2, 3, 4, 5, 6, 7,", raw=True, precision="q4", max_tokens=int(sys.argv[2]))
resident = [int(Path("/proc/self/statm").read_text().split()[1]) * 4096 for _ in reply]
print(json.dumps([len(reply.tokens), resident]))
"""


@slow
def test_memory_is_flat_over_2000_tokens():
    def after(count):
        result = execute(ROOT / "reference" / "gpu-meter", sys.executable, "-c", COUNTING, MODEL, count)
        assert result.returncode == 0, result.stderr
        counts = json.loads(result.stderr.splitlines()[-1])
        return *json.loads(result.stdout), (counts["peak_bytes"], counts["allocations"])

    (_, _, after_two), (count, resident, after_all) = after(2), after(2000)
    print(after_all, f"the host took {(max(resident[20:]) - resident[19]) / MIB:.1f} MiB more than after 20 tokens")
    assert count == 2000 and after_all == after_two and max(resident[20:]) - resident[19] < 4 * MIB


def test_a_budget_little_above_the_cache_keeps_the_layers_whole():
    plan = command("plan", MODEL, "--precision", "q4", "--budget", "52MiB")
    assert plan["total_bytes"] <= 52 * MIB and plan["dispatches"] < 20 * 30
