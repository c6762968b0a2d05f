#!/usr/bin/env python3
"""SmolLM2-135M-Instruct beside llama.cpp's Vulkan backend, on one driver: speed, device memory and divergence from f32.
It needs a release build of the Python package, and llama.cpp's programs on the path, as `.ci/full generation` has."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tenure
from huggingface_hub import snapshot_download
from versus_peers import ROOT, TENURE

sys.path.append(str(ROOT / "reference"))
import llama_cpp
from divergence import TEXT, mean_divergences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, REPLY, ROUNDS = 512, 64, 3
METER = ROOT / "reference" / "gpu-meter"


def own_speeds(generator: tenure.Generator) -> tuple[float, float]:
    """Tokens in a second, of a prompt and of a reply, each from an empty cache as in llama-bench."""
    ids, start = generator.tokens(TEXT.read_text(), raw=True)[:PROMPT], time.perf_counter()
    generator.scores(ids)
    middle, reply = time.perf_counter(), generator.generate("The", raw=True, max_tokens=REPLY, temperature=0)
    list(reply)
    assert len(reply.tokens) == REPLY
    return PROMPT / (middle - start), REPLY / (time.perf_counter() - middle)


def peer_speeds(file: Path) -> tuple[float, float]:
    result = llama_cpp.run("llama-bench", "-m", file, "-ngl", 99, "-p", PROMPT, "-n", REPLY, "-r", 1, "-o", "json")
    prompt, reply = json.loads(result.stdout)
    assert "Vulkan" in prompt["backends"] and prompt["gpu_info"], prompt
    return prompt["avg_ts"], reply["avg_ts"]


def peak_mib(*command: object) -> float:
    return float(json.loads(llama_cpp.run(METER, *command).stderr.splitlines()[-1])["peak_bytes"] / 2**20)


def compare(folder: Path, generator: tenure.Generator, precision: str, file: Path) -> None:
    own_speeds(generator)
    rounds = [(*own_speeds(generator), *peer_speeds(file)) for _ in range(ROUNDS)]
    prompt, reply, peer_prompt, peer_reply = map(statistics.median, zip(*rounds))
    memory = peak_mib(TENURE, "generate", folder, "Hello", "--max-tokens", 4, "--precision", precision)
    peer_memory = peak_mib("llama-completion", "-m", file, "-ngl", 99, "-c", 2048, "-n", 4, "-p", "Hello", "-no-cnv")
    print(
        f"{precision} and {file.stem}: prompt {prompt:.0f} and {peer_prompt:.0f} tokens/s ({prompt / peer_prompt:.1f}x), "
        f"reply {reply:.1f} and {peer_reply:.1f} ({reply / peer_reply:.1f}x), {memory:.0f} and {peer_memory:.0f} MiB",
        flush=True,
    )


def main() -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))
    with tempfile.TemporaryDirectory() as scratch:
        files = llama_cpp.write_files(folder, Path(scratch))
        compare(folder, tenure.Generator(folder, precision="f16"), "f16", files["F16"])
        compare(folder, tenure.Generator(folder, precision="q8"), "q8", files["Q8_0"])
        compare(folder, tenure.Generator(folder, precision="q4"), "q4", files["Q4_0"])
        found = mean_divergences(folder, files)
    print("mean KL divergence from f32:", ", ".join(f"{kind} {value:.5f}" for kind, value in found.items()))
    assert found["q8"] <= found["Q8_0"] and found["q4"] <= found["Q4_0"]


if __name__ == "__main__":
    main()
