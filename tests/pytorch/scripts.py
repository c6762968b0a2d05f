"""Training scripts as people write them. Each calls `prepare` on its modules, which is the one line that is added.

`python scripts.py NAME BUDGET OUT` runs one and saves its weights. BUDGET is bytes for each module, `none` or `eager`.
"""

import copy
import os
import sys
import tempfile

import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def convolutions(width=24, norm=nn.BatchNorm2d, outputs=10):
    def block(inputs):
        return [nn.Conv2d(inputs, width, 3, padding=1, bias=False), norm(width), nn.SiLU()]

    return nn.Sequential(
        *block(3), *block(width), *block(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, outputs)
    )


def group_norm(width):
    return nn.GroupNorm(4, width)


def photos(count, rows=32):
    return DataLoader(TensorDataset(torch.randn(count, 3, 48, 48), torch.randint(10, (count,))), rows)


def recipe(prepare):
    model, train, test = convolutions(), photos(32 * 5 + 9), photos(40)
    average = copy.deepcopy(model)
    prepare(model)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3, nesterov=True)
    scheduler, scores = optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=3), []
    for count, (x, labels) in enumerate(train, 1):
        share, order = torch.distributions.Beta(0.8, 0.8).sample().item(), torch.randperm(len(x))
        output = model.train()(share * x + (1 - share) * x[order])
        (
            (share * F.cross_entropy(output, labels) + (1 - share) * F.cross_entropy(output, labels[order])) / 2
        ).backward()
        if count % 2 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            for old, new in zip(average.parameters(), model.parameters()):
                old.data.mul_(0.5).add_(new.data, alpha=0.5)
            with torch.no_grad():
                scores += [model.eval()(x) for x, _ in test]
    return nn.ModuleList([model, average, nn.ParameterList([torch.cat(scores)])])


def generator():
    layers = nn.ConvTranspose2d(8, 24, 12, 12), nn.Tanh(), nn.ConvTranspose2d(24, 24, 4, 2, 1, bias=False)
    return nn.Sequential(
        nn.Linear(16, 32),
        nn.Unflatten(1, (8, 2, 2)),
        *layers,
        nn.BatchNorm2d(24),
        nn.SiLU(),
        nn.Conv2d(24, 3, 3, padding=1),
        nn.Tanh(),
    )


def gan(prepare):
    maker, judge = generator(), convolutions(outputs=1)
    prepare(maker)
    prepare(judge)
    optimizers = [optim.Adam(it.parameters(), 2e-4, (0.5, 0.999)) for it in (maker, judge)]
    for real, _ in photos(96):
        fake, ones = maker(torch.randn(32, 16)), torch.ones(32, 1)
        optimizers[1].zero_grad()
        losses = (F.binary_cross_entropy_with_logits(judge(x), y) for x, y in ((real, ones), (fake.detach(), 1 - ones)))
        sum(losses).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.binary_cross_entropy_with_logits(judge(fake), ones).backward()
        optimizers[0].step()
    return nn.ModuleList([maker, judge])


def wgan_gp(prepare):
    maker, critic = generator(), convolutions(norm=group_norm, outputs=1)
    prepare(maker)
    prepare(critic)
    optimizers = [optim.SGD(it.parameters(), 0.05) for it in (maker, critic)]
    for real, _ in photos(64):
        fake = maker(torch.randn(32, 16))
        between = real.lerp(fake.detach(), torch.rand(32, 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        optimizers[1].zero_grad()
        (
            critic(fake.detach()).mean() - critic(real).mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()
        ).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (-critic(fake).mean()).backward()
        optimizers[0].step()
    return nn.ModuleList([maker, critic])


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = (
            nn.Embedding(50, 32),
            nn.LSTM(32, 96, 2, batch_first=True),
            nn.Linear(96, 50),
        )

    def forward(self, tokens, state):
        hidden, state = self.lstm(self.embedding(tokens), state)
        return self.head(hidden), state


def lstm(prepare):
    model, text, state = Words(), torch.randint(50, (64, 3 * 100 + 1)), None
    prepare(model)
    optimizer = optim.RMSprop(model.parameters(), 1e-3, eps=1e-5)
    for start in range(0, 300, 100):
        scores, state = model(text[:, start : start + 100], state)
        optimizer.zero_grad()
        F.cross_entropy(scores.flatten(0, 1), text[:, start + 1 : start + 101].flatten()).backward()
        optimizer.step()
        state = tuple(it.detach() for it in state)
    return model


def transformers_trainer(prepare):
    import transformers

    sizes = {
        "vocab_size": 99,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 256,
    }
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model, lengths = transformers.BertForSequenceClassification(config), torch.randint(60, 128, (104,))
    rows = [{"input_ids": torch.randint(1, 99, (it,)), "labels": it % 2} for it in lengths]

    def padded(rows):
        tokens = nn.utils.rnn.pad_sequence([it["input_ids"] for it in rows], batch_first=True)
        return {
            "input_ids": tokens,
            "attention_mask": (tokens > 0).long(),
            "labels": torch.stack([it["labels"] for it in rows]),
        }

    prepare(model)
    with tempfile.TemporaryDirectory() as folder:
        batches = {"per_device_train_batch_size": 24, "per_device_eval_batch_size": 24}
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            learning_rate=1e-3,
            adam_epsilon=1e-5,
            eval_strategy="epoch",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
            **batches,
        )
        transformers.Trainer(model, settings, padded, rows, rows[:30]).train()
    return model


def lightning(prepare):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = convolutions()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return optim.AdamW(self.parameters(), 1e-2, eps=1e-5)

    model = Classifier()
    prepare(model)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "default_root_dir": folder}
        lightning.Trainer(max_epochs=2, gradient_clip_val=0.5, **options).fit(model, photos(64), photos(32))
    return model


def two_ranks(prepare):
    torch.distributed.init_process_group("gloo")
    model = convolutions()
    prepare(model)
    parallel, optimizer = nn.parallel.DistributedDataParallel(model), optim.SGD(model.parameters(), 0.1, momentum=0.9)
    torch.manual_seed(1 + torch.distributed.get_rank())
    for x, labels in photos(96):
        optimizer.zero_grad()
        F.cross_entropy(parallel(x), labels).backward()
        optimizer.step()
    torch.distributed.destroy_process_group()
    return model


def main(name, budget, out):
    def prepare(module):
        if budget != "eager":
            module.compile(backend="tenure", options={"budget": None if budget == "none" else int(budget)})

    torch.manual_seed(0)
    weights = globals()[name](prepare).state_dict()
    torch.save(weights, out + os.environ.get("RANK", "0"))


if __name__ == "__main__":
    main(*sys.argv[1:])
