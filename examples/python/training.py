"""Trains ResNet-18 on 32x32 images, and evaluates it now and then. The last step takes the memory of the first."""

import tenure
import torch
import torchvision
from common import parser
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

options = parser(__doc__, batch=32, epochs=1, every=100, images=3200)
options.add_argument("--cifar", help="the folder that holds cifar-10-batches-py; random images by default")
args = options.parse_args()


def loader(is_training: bool) -> DataLoader[tuple[torch.Tensor, int]]:
    data = datasets.FakeData(args.images if is_training else args.batch, (3, 32, 32), 10, transforms.ToTensor())
    if args.cifar:
        data = datasets.CIFAR10(args.cifar, is_training, transforms.ToTensor())
    return DataLoader(data, args.batch, shuffle=is_training)


train, test, module = loader(True), loader(False), torchvision.models.resnet18(num_classes=10)
optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train))
trainer = tenure.Trainer(module, next(iter(train)), loss=torch.nn.CrossEntropyLoss(), optimizer=optimizer)

for step, (x, labels) in enumerate((batch for _ in range(args.epochs) for batch in train), 1):
    loss = trainer.step(x, labels)
    schedule.step()
    if step % args.every == 0:
        accuracy = torch.cat([trainer.predict(x).argmax(1) == labels for x, labels in test]).float().mean()
        print(f"step {step}: loss {loss:.3f}, accuracy {accuracy:.1%}, {trainer.plan.total_bytes / 2**20:.0f} MiB")
