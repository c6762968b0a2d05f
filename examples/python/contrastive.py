"""A contrastive loss over the large maps of a feature pyramid, with gradients through all of them, in a small budget.

The encoder runs a few images at a time, twice, and the gradient is exactly that of the whole batch.
"""

import tenure
import torch
from common import parser
from torch.nn import functional as F
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

options = parser(__doc__, batch=40, size=400, steps=10, budget=1024)
options.add_argument("--backbone", default="resnet50")
args = options.parse_args()

# Its batch norms are frozen, so the images meet only in the loss. It gives a dict of maps.
pyramid = resnet_fpn_backbone(backbone_name=args.backbone, weights=None, trainable_layers=5)


def info_nce(maps: dict[str, torch.Tensor]) -> torch.Tensor:
    first, second = F.normalize(maps["1"].flatten(1)).chunk(2)
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


images = torch.randn(args.batch // 2, 3, args.size, args.size)
views = torch.cat([images, images + torch.randn_like(images)])
optimizer = torch.optim.SGD(pyramid.parameters(), lr=1e-3)
trainer = tenure.Trainer(pyramid, (views, None), loss=info_nce, optimizer=optimizer, budget=f"{args.budget}MiB")
print(f"{trainer.plan.total_bytes / 2**20:.0f} MiB:", "; ".join(trainer.plan.measures))
for step in range(args.steps):
    print(f"step {step}: loss {trainer.step(views):.4f}")
