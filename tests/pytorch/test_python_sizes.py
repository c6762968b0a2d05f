"""Sizes that change from call to call, against PyTorch."""

import contextlib
import copy
import json
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import tenure
import torch
import transformers
from harness import TINY
from small_jobs import Function, close, eager_step, least_budget, mlp, same_weights, sgd
from tenure._native import Runner
from tenure._torch.capture import Source
from tenure.errors import InputError, TraceError
from torch import nn
from torch.nn import functional as F


@contextlib.contextmanager
def nothing_new():
    """Pipelines are built only for a new plan, which takes a trace."""
    with (
        patch.object(Source, "trace", side_effect=AssertionError("a new trace")),
        patch.object(Runner, "extend", side_effect=AssertionError("a new plan")),
    ):
        yield


def drawn(*ranges, count=4):
    """Every combination of the ranges' ends, and some sizes between."""
    generator, sizes = random.Random(17), [()]
    for ends in ranges:
        sizes = [(*earlier, end) for earlier in sizes for end in ends]
    return sizes + [tuple(generator.randint(*ends) for ends in ranges) for _ in range(count)]


def tokens(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, (length + 1) // 2 :] = 0
    return {"input_ids": torch.randint(1, 50, (rows, length)), "attention_mask": mask}


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=50, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)

    def batch(rows, length):
        return tokens(rows, length), torch.randint(50, (rows, length))

    return transformers.BertForMaskedLM(config), batch, {"seq": (1, 80)}


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, dropout_rate=0, use_cache=False, **sizes)

    def batch(rows, length, answer):
        labels = torch.randint(50, (rows, answer))
        return tokens(rows, length) | {"decoder_input_ids": labels.roll(1, 1)}, labels

    return transformers.T5ForConditionalGeneration(config), batch, {"seq": (1, 70), "decoder_input_ids.1": (1, 12)}


def gpt2():
    """Its masks ask whether the batch is 1."""
    rates = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False, **rates)

    def batch(rows, length):
        return {"input_ids": torch.randint(50, (rows, length))}, torch.randint(50, (rows, length))

    return transformers.GPT2LMHeadModel(config), batch, {"seq": (2, 70)}


class Convolutional(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def convolutional():
    layers = [nn.Conv2d(3, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.Tanh(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1)]
    module = Convolutional(*layers, nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 50))

    def batch(rows, height, width):
        return {"x": torch.randn(rows, 3, height, width)}, torch.randint(50, (rows,))

    return module, batch, {"height": (9, 40), "width": (5, 33)}


def scores(output):
    return getattr(output, "logits", output)


def loss(output, labels):
    return F.cross_entropy(scores(output).flatten(0, -2), labels.flatten())


@pytest.mark.parametrize(
    "network", [bert, convolutional, *(pytest.param(it, marks=pytest.mark.slow) for it in (gpt2, t5))]
)
def test_a_size_never_seen_matches_pytorch_in_training_and_inference(network):
    torch.manual_seed(0)
    module, batch, dims = network()
    eager, example = copy.deepcopy(module), batch(3, *(least + 4 + at for at, (least, _) in enumerate(dims.values())))
    trainer, optimizer = (
        tenure.Trainer(module, example, loss=loss, optimizer=sgd(module, 0.02), dims=dims),
        sgd(eager, 0.02),
    )
    with nothing_new():
        for sizes in drawn((1, 3), *dims.values()):
            x, labels = batch(*sizes)
            close(scores(trainer.predict(x)), scores(eager.eval()(**x)))
            close(trainer.step(x, labels), eager_step(lambda x: eager.train()(**x), optimizer, x, labels, loss))
    same_weights(module.state_dict(), eager)


def llama():
    """It has a causal mask, and two heads for each of its keys."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), *gpt2()[1:]


@pytest.mark.parametrize("spelling", ["sdpa", pytest.param("eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("network", [llama, *(pytest.param(it, marks=pytest.mark.slow) for it in (bert, gpt2))])
def test_a_gpus_kernels_for_attention_train_as_pytorch_does(network, spelling, tmp_path):
    # The portable target has one binding too few for the gradients under a mask.
    card = json.loads((TINY / "target_v1.json").read_text())
    card["limits"] |= {"subgroup_size": None, "max_binding_bytes": 2**27, "max_buffer_bytes": 2**28, "max_bindings": 12}
    (tmp_path / "card.json").write_text(json.dumps(card))
    torch.manual_seed(0)
    module, batch, dims = network()
    module.set_attn_implementation(spelling)
    eager, settings = copy.deepcopy(module), {"dims": dims, "target": str(tmp_path / "card.json")}
    trainer = tenure.Trainer(module, batch(3, 20), loss=loss, optimizer=sgd(module, 0.02), **settings)
    optimizer = sgd(eager, 0.02)
    for x, labels in (batch(3, 70), batch(2, 9)):
        close(trainer.step(x, labels), eager_step(lambda x: eager(**x), optimizer, x, labels, loss))
    same_weights(module.state_dict(), eager)
    assert "fn by_key1" in trainer.plan.html()


def of_sequences(x):
    batch, length, _ = x.shape
    positions = torch.arange(length)
    written = x.clone()
    written[:, ::2] = 1.0
    written[:, -1] = x[:, 0]
    return [
        x.softmax(1).cumsum(1) * length**-0.5,
        x.var(1, correction=0) + x.mean((0, 1)) + x.amax(1) + x.logsumexp(1) / len(x),
        x.view(batch * length, 2, 2).transpose(0, 1).reshape(-1, 2),
        x.reshape(batch, 4, length) @ x,
        torch.cat([x.flip(1), x[:, -1:], x[:, : math.ceil(length / 2)], x[:, :3]], 1),
        F.pad(x, (0, 0, 2, -length % 4)).unflatten(1, (-1, 2)).sum(2),
        F.pad(x.transpose(1, 2), (1, 3), mode="replicate").unfold(2, 3, 2),
        (x @ x.mT).tril() + torch.eye(length) + (x @ x.mT).diagonal(0, 1, 2)[..., None],
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        x[:, positions // 2] * (positions / length)[:, None] + torch.full((length, 1), length),
        x.gather(1, x.argsort(1)) + x.sort(1, descending=True).values,
        x[torch.arange(batch), x[..., 0].argmax(1)],
        x.repeat(2, 3, 1) + x.roll(1, 1).repeat_interleave(3, 1).repeat(2, 1, 1),
        torch.einsum("bsd,btd->st", x, x),
        torch.linspace(0, 1, 4) * F.normalize(x, dim=1),
        written,
    ]


def of_images(x):
    height, width = x.shape[-2:]
    weight = torch.linspace(-1, 1, 36).view(2, 2, 3, 3)
    return [
        F.conv_transpose2d(F.conv2d(x, weight, stride=2, padding=1), weight, stride=2, padding=1, output_padding=1),
        F.conv2d(F.pad(x, (1, 2, 2, 1), mode="reflect"), weight, dilation=2),
        F.max_pool2d(x, 2, ceil_mode=True) + F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_max_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 2),
        F.interpolate(x, scale_factor=2) + F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x[..., ::2, ::2], size=(height, width)) + F.instance_norm(x),
        F.interpolate(x, size=(5, 6), mode="bicubic") + F.interpolate(x, (5, 6), mode="bilinear", align_corners=True),
        F.pixel_shuffle(x.repeat(1, 2, 1, 1), 2),
    ]


@pytest.mark.parametrize(
    ("function", "shape", "dims"),
    [
        (of_sequences, lambda length: (length, 4), {"seq": (1, 11)}),
        (of_images, lambda height, width: (2, height, width), {"height": (3, 12), "width": (3, 9)}),
    ],
)
def test_operators_and_their_gradients_take_any_size(function, shape, dims):
    def total(outputs):
        return sum(it.sin().mean() for it in outputs)

    torch.manual_seed(0)
    example = torch.ones(3, *shape(*(greatest for _, greatest in dims.values())))
    module = nn.Sequential(nn.PReLU(), Function(function))
    eager = copy.deepcopy(module)
    trainer, optimizer = (
        tenure.Trainer(module, (example, None), loss=total, optimizer=sgd(module), dims=dims),
        sgd(eager),
    )
    with nothing_new():
        for rows, *sizes in drawn((1, 3), *dims.values()):
            x = torch.randn(rows, *shape(*sizes))
            value, outputs = trainer.step(x, return_output=True)
            torch.testing.assert_close(outputs, eager(x), rtol=1e-4, atol=1e-4)
            close(value, eager_step(eager, optimizer, x, None, lambda outputs, _: total(outputs)))
    same_weights(module.state_dict(), eager)


def branches(x):
    length = x.shape[1]
    if length % 2:
        x = F.pad(x, (0, 1), value=3.0)
    if not isinstance(length, int) or length > 6:
        x = -x
    return x.squeeze(1) * x.shape[1] if length > 1 else x.sum(1, keepdim=True)


def test_each_branch_on_a_size_gets_a_plan_and_a_saved_model_has_all():
    model = tenure.compile(Function(branches), torch.ones(2, 4), dims={"seq": (1, 10)})
    loaded = pickle.loads(pickle.dumps(model))
    with nothing_new():
        for x in (torch.randn(rows, length) for rows in (1, 2, 5) for length in range(1, 11)):
            close(model(x), branches(x))
            close(loaded(x), branches(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[:, at] * at for at in range(x.shape[1])),
        lambda x: x * {"3": 2.0}.get(f"{x.shape[1]}", 1.0),
        lambda x: x * {"torch.Size([2, 3])": 2.0}.get(str(x.shape), 1.0),
        lambda x: x * {3: 2.0}.get(x.shape[1], 1.0),
        lambda x: x * math.log(x.shape[1]) + int(x.shape[1] * 0.7),
        lambda x: x[:, : x.shape[1] - 2].sum(1) + torch.linspace(1, 2, x.shape[1]).sum(),
        lambda x: x[:2].squeeze(),
        lambda x: {"sum": x.sum(1), "length": x.shape[1]},
    ],
)
def test_code_that_needs_a_size_as_a_number_gets_the_present_one(function):
    model = tenure.compile(Function(function), torch.ones(3, 4), dims={"seq": (1, 100)})
    for x in (torch.randn(shape) for shape in [(3, 100), (2, 3), (1, 2), (4, 1)]):
        torch.testing.assert_close(dict(got) if isinstance(got := model(x), dict) else got, function(x))


def test_a_size_outside_its_range_is_refused_by_name():
    model = tenure.compile(Function(lambda x: x.mean(1)), torch.ones(2, 4), dims={"seq": (2, 8)})
    for refusing in (model, pickle.loads(pickle.dumps(model))):
        for length in (1, 9):
            with pytest.raises(InputError, match=f"axis 1 of the input `x` is {length}, outside .* `seq`, 2 to 8"):
                refusing(torch.ones(2, length))
    with pytest.raises(InputError, match="no dimension named `y.1`; it has batch, seq, width, x.AXIS"):
        tenure.compile(Function(torch.sin), torch.ones(2, 4), dims={"y.1": 8})
    with pytest.raises(InputError, match="the input `x` has 2 axes"):
        tenure.compile(Function(torch.sin), torch.ones(2, 4), dims={"x.2": 8})


class Pairs(nn.Module):
    def forward(self, a, b):
        return a @ b.mT


def test_axes_of_one_name_may_differ_and_any_axis_can_be_named():
    model = tenure.compile(Pairs(), (torch.ones(2, 4, 3), torch.ones(2, 4, 3)), dims={"seq": 9, "a.-1": (2, 5)})
    a, b = torch.randn(2, 7, 5), torch.randn(2, 3, 5)
    close(model(a, b), a @ b.mT)
    with nothing_new():
        close(model(b[:1, :, :2], a[:1, :, :2]), b[:1, :, :2] @ a[:1, :, :2].mT)


@pytest.mark.slow
def test_a_short_last_batch_needs_nothing_new_under_the_least_budget():
    torch.manual_seed(0)
    module = nn.Sequential(nn.TransformerEncoderLayer(12, 2, 6, 0.0, batch_first=True), nn.Flatten(), nn.Linear(744, 5))
    eager, x, y = copy.deepcopy(module), torch.randn(6, 62, 12), torch.randint(5, (6,))
    options = {"loss": F.cross_entropy, "optimizer": sgd(module, 0.01, momentum=0.9)}
    make = lambda budget: tenure.Trainer(module, (x, y), budget=budget, **options)
    trainer = make(least_budget(make))
    optimizer = sgd(eager, 0.01, momentum=0.9)
    with nothing_new():
        for rows in (2, 6, 1, 5):
            close(trainer.step(x[:rows], y[:rows]), eager_step(eager, optimizer, x[:rows], y[:rows], F.cross_entropy))
    same_weights(module.state_dict(), eager)


class NormsUnlessAlone(nn.Module):
    """One row takes other steps, which train other weights and need more memory."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.alone = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 512)
        self.activation = nn.Tanh()

    def forward(self, x):
        x = self.activation(self.first(x))
        return self.norm(x) if len(x) > 1 else self.alone(x).softmax(1).view(1, 8, 64).square().sum(2)


@pytest.mark.parametrize("is_tight", [False, True])
def test_a_branch_on_the_batch_is_planned_with_the_rest_and_again_after_a_change(is_tight):
    torch.manual_seed(0)
    module = NormsUnlessAlone()
    eager, x, y = copy.deepcopy(module), torch.randn(4, 4), torch.randint(8, (4,))
    options = {"loss": F.cross_entropy, "optimizer": sgd(module)}
    make = lambda budget: tenure.Trainer(module, (x, y), budget=budget, **options)
    trainer = make(least_budget(make) if is_tight else None)
    optimizer = sgd(eager)

    def step(rows):
        close(trainer.step(x[:rows], y[:rows]), eager_step(eager, optimizer, x[:rows], y[:rows], F.cross_entropy))

    for activation in (module.activation, nn.Sigmoid()):
        module.activation = eager.activation = activation
        step(4)
        with nothing_new():
            for rows in (1, 3, 1):
                step(rows)
    same_weights(module.state_dict(), eager)


def test_a_weight_that_a_branch_leaves_out_keeps_its_own_count_of_steps():
    torch.manual_seed(0)
    module = NormsUnlessAlone()
    eager, x, y = copy.deepcopy(module), torch.randn(4, 4), torch.randint(8, (4,))
    own, optimizer = (torch.optim.Adam(it.parameters(), 0.01, eps=1e-4) for it in (module, eager))
    trainer = tenure.Trainer(module, (x, y), loss=F.cross_entropy, optimizer=own)
    for rows in (1, 4, 3, 1, 1, 4):
        close(trainer.step(x[:rows], y[:rows]), eager_step(eager, optimizer, x[:rows], y[:rows], F.cross_entropy))
    same_weights(module.state_dict(), eager)


@pytest.mark.parametrize("width", [3, 5])
def test_branches_that_use_two_tensors_of_one_name_run_and_are_not_saved(width):
    tables = {("rows", "many"): torch.randn(4, 3), ("rows", "one"): torch.randn(4, width)}
    module = Function(lambda x: x @ tables["rows", "many" if len(x) > 1 else "one"])
    model = tenure.compile(module, torch.ones(3, 4))
    for x in (torch.randn(rows, 4) for rows in (3, 1, 2, 1)):
        close(model(x), module(x))
    with pytest.raises(TraceError, match="tables.tuple` is another tensor for other sizes"):
        pickle.dumps(model)


def test_an_onnx_file_takes_a_range(tmp_path):
    module, path = (
        nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)).eval(),
        tmp_path / "m.onnx",
    )
    axes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length")}
    torch.onnx.export(module, (torch.ones(2, 5, 8),), path, dynamic_shapes=(axes,), verbose=False)
    model = tenure.compile(path, dims={"batch": 3, "length": (1, 70)})
    with nothing_new():
        for x in (torch.randn(*sizes, 8) for sizes in drawn((1, 4), (1, 70))):
            close(model(x), module(x))


def test_an_example_of_one_row_serves_any_batch():
    module = mlp()
    model = tenure.compile(module, torch.ones(1, 4))
    for serving in (pickle.loads(pickle.dumps(model)), model):
        close(serving(x := torch.randn(5, 4)), module(x))


def test_threads_meet_new_sizes_at_once():
    modules, x = [mlp(), mlp(nn.ReLU())], torch.randn(1, 9, 4)
    models = [tenure.compile(module, x, dims={"seq": (1, 9)}) for module in modules]
    with nothing_new(), ThreadPoolExecutor(2) as threads:
        for part in (x[:, :length] for length in range(1, 10)):
            for got, module in zip(threads.map(tenure.Model.__call__, models, [part, part]), modules):
                close(got, module(part))
