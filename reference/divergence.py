"""How far a language model in a few bits strays from itself in f32: Tenure's, and llama.cpp's."""

from __future__ import annotations

import json
from pathlib import Path

import llama_cpp
import numpy as np
import tenure
import torch
import transformers

# Creative Commons has put this text in the public domain, and Debian has it.
TEXT = Path("/usr/share/common-licenses/CC0-1.0")
TOKENS = 1024


def mean_divergences(folder: Path, files: dict[str, Path]) -> dict[str, float]:
    """The mean KL divergence over the text's positions, in nats, by Tenure's precisions and llama.cpp's types.

    llama.cpp's weights run in transformers, which spares them the rounding that its kernels add. Tenure's run on the
    device, with their f16 cache.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(" ".join(TEXT.read_text().split()))[:TOKENS]
    exact, config = (
        model(torch.tensor([ids])).logits[0].log_softmax(1),
        json.loads((folder / "config.json").read_text()),
    )

    def divergence(scores: torch.Tensor) -> float:
        return float((exact.exp() * (exact - scores.log_softmax(1))).sum(1).mean())

    def of_tenure(generator: tenure.Generator) -> float:
        return divergence(torch.from_numpy(np.stack([generator.scores(ids[: at + 1]) for at in range(len(ids))])))

    found = {"q8": of_tenure(tenure.Generator(folder, precision="q8"))}
    found["q4"] = of_tenure(tenure.Generator(folder, precision="q4"))
    for kind in ["Q8_0", "Q4_0"]:
        rounded = llama_cpp.read_weights(files[kind], config)
        for name, weight in model.named_parameters():
            weight.copy_(torch.tensor(rounded[llama_cpp.own_name(name, config)]))
        found[kind] = divergence(model(torch.tensor([ids])).logits[0])
    return found
