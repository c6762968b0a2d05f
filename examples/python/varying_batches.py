"""Evaluates an Inception regressor on batches of many sizes, all in one fixed arena."""

import tenure
import torch
from common import parser
from torch import nn


def unit(inputs: int, outputs: int, kernel: tuple[int, int]) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding="same"), nn.BatchNorm2d(outputs), nn.ReLU())


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        wide = nn.Sequential(unit(3, 32, (1, 1)), unit(32, 32, (1, 7)), unit(32, 32, (7, 1)))
        self.branches = nn.ModuleList([unit(3, 32, (1, 1)), wide, nn.AvgPool2d(3, 1, 1)])
        self.head = nn.Sequential(unit(67, 128, (1, 1)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([branch(x) for branch in self.branches], 1))


args = parser(__doc__, largest=256, runs=20).parse_args()
model = tenure.compile(Regressor(), torch.empty(min(args.largest, 16), 3, 40, 48), budget="32MiB")
for rows in torch.randint(1, args.largest + 1, [args.runs]).tolist():
    mean = model(torch.randn(rows, 3, 40, 48)).mean()
    print(f"{rows} rows: mean {mean:.3f}, {model.plan.total_bytes / 2**20:.1f} MiB")
