"""Runs VGG16 in a loop. An output that is still alive holds nothing on the device."""

import tenure
import torch
import torchvision
from common import parser

args = parser(__doc__, batch=16, size=224, runs=10).parse_args()
x = torch.randn(args.batch, 3, args.size, args.size)
model = tenure.compile(torchvision.models.vgg16(), x, budget="128MiB")
for run in range(args.runs):
    output = model(x)
    print(f"run {run}: {tuple(output.shape)} in {model.plan.total_bytes / 2**20:.0f} MiB")
