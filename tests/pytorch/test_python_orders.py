"""Operators that sort, search, scatter and draw: values and gradients against eager PyTorch."""

import math

import pytest
import tenure
import torch
from harness import of
from torch import nn, tensor
from torch.nn import functional as F

AT = tensor([[0, 1, 0, 3, 1], [2, 2, 0, 1, 1], [0, 0, 0, 3, 2]])
BAGS, STARTS = tensor([0, 3, 1, 1, 2, 0, 3]), tensor([0, 2, 2, 6])
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def pooled(x):
    y, at = F.max_pool2d(x, 2, return_indices=True)
    return [y, at, F.max_unpool2d(y, at, 2), F.max_pool1d(x[0], 3, 2, 1, return_indices=True)[1]]


# Each takes a tensor of 2 x 3 x 4 x 6.
CASES = {
    "diagonals": lambda x: [
        (x[0, 0] @ x[0, 0].T).fill_diagonal_(-9),
        (x[0, 0].T * 1).fill_diagonal_(2),
        x.diagonal_scatter(x[0, :, :2].permute(1, 0, 2)[..., :4], 1, 2, 3),
        x.diagonal_scatter(x[:, 0, :, :2], -1, 1, 3),
        (x * 2).as_strided((5, 3), (7, 2), 4),
    ],
    "angles": lambda x: [x.atan2(x.flip(3)), x.hypot(x[0]), x.copysign(x.flip(0)), x.signbit(), (x * 2).erfc().log()],
    "gamma": lambda x: [(x * 3).lgamma(), (x.abs() * 5 + 0.1).digamma(), (x.abs() * 50).lgamma()],
    "shifts": lambda x: [(x * 50).long() << 3, (x * 50).long() >> AT[0, 3], (x * 50).int() >> 2, x],
    "scatter_reduce": lambda x: [
        x[0, 0].scatter_reduce(0, AT, x[1, 1, :3, :5], how, include_self=own)
        for how in REDUCTIONS
        for own in (True, False)
    ],
    "scatter_ties": lambda x: [
        (x[0, 0] * 0).scatter_reduce(0, AT, x[1, 1, :3, :5].clamp(max=0.2), "amax", include_self=False)
    ],
    "index_reduce": lambda x: [x.index_reduce(2, AT[0, :4], x.flip(0), how) for how in REDUCTIONS[1:]],
    "masks": lambda x: [x.masked_scatter(x[0] > 0, x.flip(3)), x.take(AT * 9)],
    "medians": lambda x: [
        x.median(),
        *x.median(2),
        *x.median(-1, keepdim=True),
        x.clamp(min=0.3).nanmedian(),
        *x.where(x < 1, torch.nan).nanmedian(3),
        *x.kthvalue(2, 1),
        x.quantile(0.3, 3),
    ],
    "nan_median": lambda x: [x.log().detach().median(3).values, x.log().detach().median(), x],
    "running": lambda x: [*x.cummax(3), *x.round().cummin(-2), x.logcumsumexp(1), x.argsort(2, descending=True)],
    "searches": lambda x: [
        torch.searchsorted(x.sort().values, x.flip(0)[..., :5].contiguous()),
        torch.searchsorted(x.round().sort().values, x.round(), right=True),
        torch.bucketize(x, tensor([-1.0, 0.0, 0.5])),
        x,
    ],
    "bags": lambda x: [
        *(F.embedding_bag(BAGS, x[0, 0], STARTS, mode=it) for it in ("sum", "mean", "max")),
        F.embedding_bag(AT, x[0, 1], mode="mean", padding_idx=0),
        F.embedding_bag(AT, x[0, 2].clamp(max=0.01) - x[0, 2].detach().clamp(max=0.01), mode="max"),
        F.embedding_bag(BAGS, x[1, 0], STARTS, mode="sum", per_sample_weights=x.flatten()[:7]),
        F.embedding_bag(BAGS[:6], x[1, 1], STARTS, include_last_offset=True),
    ],
    "resizes": lambda x: [
        *(
            F.interpolate(x, size, mode=it, antialias=True)
            for it in ("bilinear", "bicubic")
            for size in ((3, 2), (7, 5))
        ),
        F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True),
        F.interpolate(x, (7, 5), mode="nearest-exact"),
    ],
    "pools": lambda x: [
        *pooled(x),
        F.avg_pool2d(x, 3, 1, 1, divisor_override=2),
        F.fold(x.reshape(2, 12, 6), (3, 4), 2),
    ],
}


class Weighted(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight.clone())

    def forward(self, zero):
        return self.function(self.weight + zero)


def weighted_sum(outputs):
    floats = (it.flatten().nan_to_num() for it in outputs if it.is_floating_point())
    return sum((it * torch.arange(len(it)).cos()).sum() for it in floats)


def assert_as_eager(function, weight):
    module, eager, zero = Weighted(function, weight), Weighted(function, weight), torch.zeros(())
    trainer = tenure.Trainer(module, (zero, None), loss=weighted_sum, optimizer=torch.optim.SGD(module.parameters(), 1))
    torch.testing.assert_close(
        trainer.step(zero, return_output=True)[1], expected := eager(zero), equal_nan=True, rtol=1e-4, atol=1e-5
    )
    weighted_sum(expected).backward()
    torch.testing.assert_close(weight - module.weight, eager.weight.grad, rtol=1e-3, atol=1e-4)
    return trainer.plan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    assert_as_eager(CASES[name], torch.randn(2, 3, 4, 6))


def test_angles_at_zeros_and_infinities():
    edges = tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 1e-30, 1e30])
    x = torch.cartesian_prod(edges, edges)
    torch.testing.assert_close(
        tenure.compile(of(lambda x: x[:, 0].atan2(x[:, 1])), x)(x), x[:, 0].atan2(x[:, 1]), equal_nan=True
    )


def long_ones(x):
    at = (x.detach().abs() * 7919).long() % x.shape[1]
    return [
        *(x * 8).round().sort(dim=1, descending=True, stable=True),
        *x.T.topk(5, 0, largest=False),
        x.gather(1, at),
        x.scatter_add(1, at // 3, x.flip(0)),
        x.detach().scatter(1, at, x.detach().flip(0)),
        x.scatter_reduce(1, at, x.flip(0), "amax"),
        F.embedding(at[0], x.T),
    ]


def test_long_rows_are_sorted_and_scattered():
    assert_as_eager(long_ones, torch.randn(2, 1500))


def test_their_work_grows_little_faster_than_their_length():
    def estimate(length):
        module = Weighted(long_ones, torch.empty(2, length))
        optimizer = torch.optim.SGD(module.parameters())
        return tenure.plan(module, (torch.zeros(()), None), loss=weighted_sum, optimizer=optimizer).estimated_ms

    assert estimate(2**20) < 10 * estimate(2**18)


def test_one_plan_sorts_and_scatters_any_length(traces):
    def function(x):
        return [*x.sort(stable=True), x.topk(2).values, x.scatter_add(1, x.argsort() // 2, x)]

    model = tenure.compile(of(function), torch.randn(2, 600), dims={"seq": (2, 600)})
    for length in 600, 2, 257, 513:
        torch.testing.assert_close(model(x := torch.randn(2, length)), function(x))
    assert len(traces) == 1


def test_draws_have_their_distributions():
    def draws(x):
        odds = x[:, :3] + tensor([1.0, 0, 3])
        return [
            torch.randint(3, 6, x.shape),
            torch.randint_like(x, 2**30),
            torch.randperm(300) + x[0, 0].long(),
            odds.multinomial(2),
            odds[0].multinomial(4000, replacement=True),
        ]

    x = torch.zeros(2000, 3)
    small, large, order, pairs, many = tenure.compile(of(draws), x)(x)
    assert small.unique().tolist() == [3, 4, 5] and abs(small.float().mean() - 4) < 0.05
    assert abs(large.mean() / 2**29 - 1) < 0.05
    assert order.sort().values.equal(torch.arange(300)) and not order.equal(torch.arange(300))
    assert (pairs.sum(1) == 2).all() and abs(pairs[:, 0].float().mean() - 1.5) < 0.08
    assert many.unique().tolist() == [0, 2] and abs(many.float().mean() - 1.5) < 0.06
