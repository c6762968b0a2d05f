"""Torch's operators from Python: values and gradients against eager PyTorch."""

import copy

import pytest
import tenure
import torch
from harness import of, relative_error
from torch import nn
from torch.nn import functional as F

LABELS, ORDER = torch.tensor([2, -100, 0, 1]), torch.tensor([3, 0, -1])
MASK = torch.tensor([[True, False, True, True, False]] * 4 + [[False] * 5])


def written_in_place(x):
    y = x.clone()
    y[:, 1] = y[:, 2] * 2
    y[0, ::2, 1:3] += 1
    y[y > 1] = 0.5
    y[ORDER[:2], 0] = x[:2, 1]
    return y.mul_(x)


def without_gradient(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale + x.detach() * x.sin()


def rounded(x):
    return x.detach().round() + (x - x.detach())


def matrix(x):
    return x.flatten(1)[:, :4]


# Each takes a tensor of [4, 6, 5, 5], some of whose elements are exactly zero.
FAMILIES = {
    "activations": lambda x: [
        *(f(x) for f in (F.relu, F.relu6, F.silu, F.gelu, F.elu, F.selu, F.celu, F.mish, F.hardswish, F.hardsigmoid)),
        *(f(x) for f in (F.leaky_relu, F.softplus, F.logsigmoid, F.softsign, torch.tanh, torch.erf, torch.abs)),
        F.glu(x, 1),
        F.prelu(x, x[0, :, 1, 1]),
        *(x.clamp(0, 1), x.sinc(), torch.maximum(x, -x * 2), torch.minimum(x, torch.zeros(5))),
    ],
    "arithmetic": lambda x: [
        *((x * x + 1e-3).log1p(), (x / 100).expm1(), (x * x + 1).rsqrt(), 2**x, 1 - x, 3 / (x * x + 1), x.square()),
        *(x % 0.7, x.fmod(0.7), x * x.trunc(), x * (LABELS // 3)[:, None, None, None], x * (ORDER / 2).sum()),
        *(torch.add(x, x.cos(), alpha=2), torch.where((x > 0) & ~(x > 1), x, 2), torch.lerp(x, x.sin(), 0.3)),
    ],
    "reductions": lambda x: [
        *(x.sum((0, 2)), x.mean(), x.var(1), x.std((2, 3), correction=0), x.amax(1), x.min(0).values, x.logsumexp(2)),
        *(x.norm(dim=1), (x * 0).norm(dim=1) + x[:, 0], x.norm(p=1), x.softmax(1) * x, x.log_softmax(-1), x.cumsum(2)),
        *(x.topk(2, 1).values, x.argmax(1) * x[:, 0], x[:, :2].prod(1), (x > 2).any(1) * x[:, 0]),
        *(torch.cdist(matrix(x), matrix(x)), F.normalize(x), F.cosine_similarity(x, x.flip(0))),
    ],
    "ties": lambda x: [
        *(f(rounded(x)) for f in (torch.max, torch.min, lambda it: it.norm(torch.inf, 1))),
        *(rounded(x).amin((1, 2)), rounded(x).amax(3, keepdim=True), rounded(x).min(1).values),
        x.masked_fill(MASK, torch.finfo().min).amin(3).clamp(min=-1),
        (x + MASK.log()).amax(3).exp(),
        matrix(x).scatter(1, LABELS.clamp(0, 1)[None], x[0, 0, 1:2, :4]),
        matrix(x).scatter(1, (matrix(x) > 0).long(), x[1, 1, :4, :4]),
        x.index_put([torch.tensor([3, 0, -1])], x[:3].sin()),
    ],
    "movement": lambda x: [
        *(x[1, :, None, -3:], x[..., ::2], x[ORDER], x[:, ORDER, :, ORDER], x[:, ORDER, ORDER], x.roll(2, 1), x.tril()),
        *(x.transpose(1, 3).reshape(4, -1), torch.stack(x.chunk(3, 1)[::2]), x.repeat(1, 2, 1, 1), x.unfold(2, 3, 2)),
        *(x.diagonal(1, 1, 3), x.gather(1, (x[:, :2] > 0).long()), x.masked_fill(MASK, 1), written_in_place(x)),
        *(F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        *(F.pad(x, (-1, 2), value=3), matrix(x).scatter_add(1, ORDER[None, :2], x[0, 0, 1:2, :2]), without_gradient(x)),
        F.pixel_shuffle(x[:, :4], 2),
    ],
    "windows": lambda x: [
        *(F.conv2d(x, x[:, :3, :3, :2], x[:, 0, 1, 1], (2, 1), 1, groups=2), F.conv1d(x[0], x[:, :5, 0, :2])),
        *(F.conv_transpose2d(x[:, :4], x[..., :3, :3], None, 2, 1, 1), F.conv2d(x, x[..., :2, :2], padding="same")),
        *(F.max_pool2d(x, 2, ceil_mode=True), F.max_pool1d(x[0], 3, 1, 1), F.avg_pool2d(x, 3, 2, 1, False, False)),
        *(F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, (1, 3))),
        *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x, (3, 8), mode="bilinear", align_corners=True),
        F.grid_sample(x, x[..., :2].cos(), padding_mode="border", align_corners=False),
    ],
    "layers": lambda x: [
        *(F.layer_norm(x, (5, 5), x[0, 0], x[1, 1]), F.group_norm(x, 2, x[0, :, 1, 1]), F.instance_norm(x)),
        *(F.rms_norm(x, [5]), F.batch_norm(x, None, None, training=True), torch.einsum("abcd,aecd->be", x, x)),
        *(F.scaled_dot_product_attention(x, x.cos(), x, MASK), F.scaled_dot_product_attention(x, x, x, is_causal=True)),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:4], scale=0.3, enable_gqa=True),
        *(F.embedding(ORDER.abs(), matrix(x), padding_idx=0), F.linear(x, x[0, 0], x[1, 1, 1])),
    ],
    "losses": lambda x: [
        *(F.cross_entropy(matrix(x), LABELS, label_smoothing=0.1), F.cross_entropy(x, x.flip(0).softmax(1))),
        F.cross_entropy(matrix(x), LABELS, torch.arange(4.0), reduction="none"),
        F.cross_entropy(x, (x[:, 0] > 0).long()),
        *(f(x, MASK.float().expand_as(x)) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
        F.binary_cross_entropy_with_logits(x, MASK.float().expand_as(x)),
        F.binary_cross_entropy(x.sigmoid(), MASK.float().expand_as(x)),
        F.binary_cross_entropy(x.sigmoid(), x.flip(0).sigmoid(), MASK + 1.0, reduction="none"),
        F.binary_cross_entropy((x.sign() * 110 + x).sigmoid(), MASK.float().expand_as(x), reduction="sum"),
        F.kl_div(x.log_softmax(1), x.flip(0).softmax(1), reduction="batchmean"),
        F.triplet_margin_loss(*matrix(x)[:3, None]),
    ],
}


class Family(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 6, 5, 5))
        self.weight.data[:, 0, 0, 0] = 0

    def forward(self, x):
        return self.function(self.weight + x)


def weighted_sum(outputs):
    return sum((y.flatten() * torch.arange(y.numel()).cos()).sum() / y.numel() ** 0.5 for y in outputs)


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family):
    torch.manual_seed(0)
    module, x = Family(FAMILIES[family]), torch.zeros(4, 6, 5, 5)
    trainer = tenure.Trainer(module, (x, None), loss=weighted_sum, optimizer=torch.optim.SGD(module.parameters(), 1))
    eager = copy.deepcopy(module)
    (_, outputs), expected = trainer.step(x, return_output=True), eager(x)
    for position, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert relative_error(got, wanted.detach()) < 1e-5, position
    weighted_sum(expected).backward()
    assert relative_error((eager.weight - module.weight).detach(), eager.weight.grad) < 1e-4


def test_division_and_small_results_keep_their_digits():
    def function(x):
        return [x % 0.1, -x % 0.1, x.fmod(0.1), x // 0.1, x // -0.1, x // 0, F.softplus(-x), F.logsigmoid(x)]

    x = torch.arange(1, 300) * 0.1
    for got, wanted in zip(tenure.compile(of(function), x)(x), function(x), strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=0)


def test_resizes_and_tests_at_their_edges():
    def function(x):
        nearest = [F.interpolate(x, (44, 82)), *(F.interpolate(x, scale_factor=it) for it in (0.29, 1.02, 2.02))]
        tests = [(x * 9).abs().byte().any(3), (x - 9).log().sign()]
        return [*nearest, F.interpolate(x, scale_factor=(1.02, 1.5), mode="bilinear"), *tests]

    x = torch.randn(1, 2, 26, 100, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(tenure.compile(of(function), x)(x), function(x), rtol=0, atol=1e-4)


def test_a_transformer_takes_a_causal_mask():
    torch.manual_seed(0)
    module, mask = nn.Transformer(8, 2, 1, 1, 16, batch_first=True), nn.Transformer.generate_square_subsequent_mask(5)
    given = {"src": torch.randn(2, 5, 8), "tgt": torch.randn(2, 5, 8), "src_mask": mask.T, "tgt_mask": mask}
    assert relative_error(tenure.compile(module, given)(**given), module.eval()(**given).detach()) < 1e-5


def test_random_layers_have_their_distributions_and_differ_from_step_to_step():
    def draws(w):
        ones, odds = w * 0 + 1, w[..., :2] * 0 + torch.tensor([1.0, 3.0]).log()
        return [F.dropout(ones, 0.25), F.dropout2d(ones), torch.randn_like(w), F.gumbel_softmax(odds, hard=True)]

    module = Family(draws)
    x, optimizer = torch.zeros(4, 6, 5, 5), torch.optim.SGD(module.parameters())
    trainer = tenure.Trainer(module, (x, None), loss=weighted_sum, optimizer=optimizer)
    kept, planes, normal, picks = map(torch.stack, zip(*(trainer.step(x, return_output=True)[1] for _ in range(50))))
    assert abs(picks[..., 1].mean() - 0.75) < 0.02
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(kept.mean() - 1) < 0.02
    assert planes.var((3, 4)).max() == 0 and abs(planes.mean() - 1) < 0.15
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03 and not torch.equal(normal[0], normal[1])
