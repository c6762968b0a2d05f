"""ResNet-101 features for a folder of photos, in a dict. Each vector costs its 8 KiB and nothing else."""

from pathlib import Path

import tenure
import torch
import torchvision
from common import parser, photos, read_photos

options = parser(__doc__, batch=32, size=224)
options.add_argument("folder", type=Path)
options.add_argument("--weights", help="of torchvision, such as IMAGENET1K_V2; random by default")
args = options.parse_args()

names = photos(args.folder)
resnet = torchvision.models.resnet101(weights=args.weights)
model = tenure.compile(resnet, torch.empty(args.batch, 3, args.size, args.size), output="avgpool", budget="192MiB")

features: dict[str, torch.Tensor] = {}
for start in range(0, len(names), args.batch):
    if batch := read_photos(args.folder, names[start : start + args.batch], args.size):
        features.update(zip(batch, model(torch.stack([*batch.values()])).flatten(1)))
print(f"{len(features)} vectors of {resnet.fc.in_features} floats, in {model.plan.total_bytes / 2**20:.0f} MiB")
