#!/usr/bin/env python3
"""Training steps that no budget of theirs holds whole. `large_steps.py NAME [BUDGET]` prints the losses of three steps
as JSON: PyTorch's, or with a budget Tenure's."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import unet
from torch.nn import functional as F

MIB = 2**20
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
STEPS = 3


class Step(NamedTuple):
    module: torch.nn.Module
    loss: Callable[..., torch.Tensor]
    optimizer: torch.optim.Optimizer
    batches: list[tuple[torch.Tensor, torch.Tensor]]

    def arguments(self) -> dict[str, Any]:
        """Those of `tenure.Trainer` and `tenure.plan`, after the module."""
        return {"example": self.batches[0], "loss": self.loss, "optimizer": self.optimizer}


def language_model(name: str, tokens: int, rank: int | None = None, *, has_weights: bool = False) -> Step:
    """`name` is on the Hub, or "llama-7b". A rank adds adapters to all linear layers, and freezes the rest."""
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

    with torch.device("cpu" if has_weights else "meta"):
        module: Any
        if has_weights:
            module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
        else:
            config = LlamaConfig() if name == "llama-7b" else AutoConfig.from_pretrained(name)
            config.use_cache = False
            module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if rank:
            module = peft.get_peft_model(module, peft.LoraConfig(r=rank, target_modules="all-linear"))
    ids = torch.randint(module.config.vocab_size, (STEPS, 1, tokens + 1))
    optimizer = torch.optim.AdamW([it for it in module.parameters() if it.requires_grad], lr=1e-4)
    return Step(module.train(), next_token_loss, optimizer, [(it[:, :-1], it[:, 1:]) for it in ids])


def next_token_loss(output: Any, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(output.logits.flatten(0, 1), labels.flatten())


def segmentation(batch: int, side: int) -> Step:
    module, images = unet.UNet(), torch.randn(STEPS, batch, 1, side, side)
    batches = [(it, torch.bucketize(it[:, 0], torch.tensor([-0.5, 0.5]))) for it in images]
    return Step(module, unet.loss, torch.optim.Adam(module.parameters(), lr=1e-4), batches)


# Each with its budget in MiB. These are only planned, for the portable target,
PLANNED: dict[str, tuple[Callable[[], Step], int]] = {
    "SmolLM2-135M": (lambda: language_model(SMOLLM, 2048), 256),
    "SmolLM2-135M with LoRA": (lambda: language_model(SMOLLM, 2048, 16), 160),
    "Llama 7B with LoRA": (lambda: language_model("llama-7b", 2048, 16), 1536),
    "U-Net, 8 of 1024x1024": (lambda: segmentation(8, 1024), 2048),
    "U-Net, 1 of 4096x4096": (lambda: segmentation(1, 4096), 2048),
}
# and these run.
RUN: dict[str, tuple[Callable[[], Step], int]] = {
    "smollm": (lambda: language_model(SMOLLM, 256, has_weights=True), 256),
    "unet": (lambda: segmentation(1, 512), 128),
}


def seeded(name: str) -> Step:
    torch.manual_seed(0)
    return RUN[name][0]()


def eager_step(step: Step, x: torch.Tensor, target: torch.Tensor) -> float:
    step.optimizer.zero_grad()
    loss = step.loss(step.module(x), target)
    loss.backward()  # type: ignore[no-untyped-call]
    step.optimizer.step()
    return loss.item()


def main(name: str, budget: str | None = None) -> None:
    step = seeded(name)
    if budget is None:
        print(json.dumps({"losses": [eager_step(step, *batch) for batch in step.batches]}))
        return
    import tenure

    trainer = tenure.Trainer(step.module, **step.arguments(), budget=budget)
    print(json.dumps({"losses": [trainer.step(*batch) for batch in step.batches], "measures": trainer.plan.measures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
