"""Times eager PyTorch in strict f32, from host array in to host array out, and writes a JSON line for each job.

Usage: time_torch.py cpu|best '[[MODEL, BATCH, TRAINS, RUNS], ...]' OUT_FILE
"""

from __future__ import annotations

import json
import sys

import torch
from time_peer import median_ms, pytorch
from torch import nn


def normed(cin: int, cout: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(cin, cout, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(cout)]


class Block(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        relu, mid = nn.ReLU(inplace=True), cout // 4
        if is_bottleneck:
            body = [*normed(cin, mid, 1), relu, *normed(mid, mid, 3, stride), relu, *normed(mid, cout, 1)]
        else:
            body = [*normed(cin, cout, 3, stride), relu, *normed(cout, cout, 3)]
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Identity() if cin == cout else nn.Sequential(*normed(cin, cout, 1, stride))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet(depths: list[int], is_bottleneck: bool) -> nn.Module:
    layers, cin = [*normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        cout = (256 if is_bottleneck else 64) * 2**stage
        for position in range(depth):
            layers.append(Block(cin, cout, 2 if stage > 0 and position == 0 else 1, is_bottleneck))
            cin = cout
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(cin, 1000))


# The targets are set for a ResNet, so these need no timm, no torchvision and no download.
RESNETS = {"resnet18": ([2, 2, 2, 2], False), "resnet50": ([3, 4, 6, 3], True)}


def model_and_image(name: str) -> tuple[nn.Module, tuple[int, int, int]]:
    if name in RESNETS:
        return resnet(*RESNETS[name]), (3, 224, 224)
    from workloads import WORKLOADS

    return WORKLOADS[name].build(), WORKLOADS[name].image


def figures(device: str, name: str, batch: int, trains: bool, runs: int) -> dict[str, object]:
    try:
        model, image = model_and_image(name)
    except ImportError as error:
        return {"lacks": str(error)}
    run, x = pytorch(model, device, trains), torch.randn(batch, *image).numpy()
    # The first run chooses cuDNN's kernels, and makes the optimiser's state.
    run(x)
    device_name = "the CPU" if device == "cpu" else getattr(torch, device).get_device_name()
    return {"median_ms": median_ms(run, x, runs), "version": torch.__version__, "device": device_name}


def best_device() -> str:
    return next(
        (kind for kind in ("cuda", "xpu") if hasattr(torch, kind) and getattr(torch, kind).is_available()), "cpu"
    )


def main(wanted: str, jobs: str, out: str) -> None:
    device = best_device() if wanted == "best" else wanted
    with open(out, "w") as file:
        for job in json.loads(jobs):
            print(json.dumps(figures(device, *job)), file=file, flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
