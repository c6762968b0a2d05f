"""Trains ResNet-18 on several machines. Start it on each, with torchrun's --nnodes, --node-rank and --master-addr."""

import torch
import torchvision
from common import parser
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

options = parser(__doc__, batch=32, images=3200, size=32)
options.add_argument("--budget", default="256MiB", help="for each rank")
args = options.parse_args()

# The gradients are on the host, so gloo exchanges them whatever the GPUs are.
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
data = torchvision.datasets.FakeData(args.images, (3, args.size, args.size), 10, torchvision.transforms.ToTensor())

module = torchvision.models.resnet18(num_classes=10)
module.compile(backend="tenure", options={"budget": args.budget})
model = DistributedDataParallel(module)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for x, labels in DataLoader(data, args.batch, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    print(f"rank {rank}: loss {loss:.3f}, norm of the last layer {module.fc.weight.norm():.6f}\n", end="", flush=True)
torch.distributed.destroy_process_group()
