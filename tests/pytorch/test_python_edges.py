"""Every operator and its gradient against eager PyTorch, at zero, ties, kinks, large values and infinities."""

import copy
import itertools
import math

import pytest
import tenure
import torch
from torch import nn
from torch.nn import functional as F

INF, NAN = math.inf, math.nan
SIZES = [0, 1e-15, 1e-4, 0.03, 0.5, 1, 2, 2.5, 3, 6, 20, 45, 88, 100, 1e4, 1e20, 3e38, INF]
POINTS = torch.tensor([*SIZES, *(-size for size in SIZES), NAN])
FEW = [0, 0.5, 1, -1, 2, -2, 3, 80, -80, 1e20, -1e20, INF, -INF, NAN]
PAIRS = torch.tensor(list(itertools.product(FEW, FEW))).T
TRIPLES = torch.tensor(list(itertools.product([0, 1, -1, 2, INF, -INF, NAN], repeat=3))).T
ROWS = torch.tensor(list(itertools.product([0, 1, -1, 100, 1e10, INF, -INF, NAN], repeat=3)))
CHANCES = torch.tensor(list(itertools.product([0, 1e-30, 0.25, 0.5, 1], repeat=2))).T
SCORES = torch.tensor(list(itertools.product(POINTS.tolist(), [0, 0.25, 1]))).T


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def first_class(x):
    return torch.zeros(len(x), dtype=torch.long)


UNARY = {
    **named(torch, "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor frac log log10 log1p log2"),
    **named(torch, "neg reciprocal round rsqrt sigmoid sign sgn sin sinc sinh sqrt square tan tanh trunc nan_to_num"),
    **named(torch, "deg2rad logit"),
    "logit with a bound": lambda x: x.logit(1e-4),
    "entr": torch.special.entr,
    "ndtr": torch.special.ndtr,
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "crossed clamp": lambda x: x.clamp(2, 1),
    "log1p of exp": lambda x: x.exp().log1p(),
    **{f"x ** {it}": lambda x, it=it: x**it for it in (0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.5, 1 / 3)},
    **{f"{it} ** x": lambda x, it=it: it**x for it in (0, 0.5, 1, 2, 10)},
    **{f"x // {it}": lambda x, it=it: x.detach() // it for it in (0.5, -3)},
    **{f"x % {it}": lambda x, it=it: x % it for it in (0.5, -3)},
}
ACTIVATIONS = {
    **named(F, "relu relu6 elu selu celu silu gelu mish hardswish hardsigmoid hardtanh hardshrink softshrink"),
    **named(F, "leaky_relu softplus logsigmoid softsign tanhshrink"),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "celu of 2": lambda x: F.celu(x, 2.0),
    "celu of -2": lambda x: F.celu(x, -2.0),
    "steep softplus": lambda x: F.softplus(x, 4, 8),
    "threshold": lambda x: F.threshold(x, 1, -2),
    "glu": lambda x: F.glu(torch.stack([torch.ones_like(x), x]), 0),
}
BINARY = {
    **named(torch, "add sub mul div pow fmod remainder maximum minimum xlogy logaddexp clamp_min clamp_max"),
    "xlog1py": torch.special.xlog1py,
    "prelu": lambda a, b: F.prelu(a[None], b),
    "floor division": lambda a, b: a.div(b, rounding_mode="floor"),
    "truncating division": lambda a, b: a.div(b, rounding_mode="trunc"),
    "comparisons": lambda a, b: torch.stack([a < b, a <= b, a == b, a != b, a >= b, a.isclose(b)]).float(),
    **{
        name: lambda a, b, name=name: getattr(F, name)(a, b, reduction="none")
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss")
    },
    "kl_div of logarithms": lambda a, b: F.kl_div(a, b, reduction="none", log_target=True),
    "margin_ranking_loss": lambda a, b: F.margin_ranking_loss(a, b, torch.ones_like(a), reduction="none"),
}
TERNARY = {
    **named(torch, "clamp lerp addcmul addcdiv"),
    "where": lambda a, b, c: torch.where(a > 0, b, c),
}
OF_CHANCES = {"binary_cross_entropy": lambda a, b: F.binary_cross_entropy(a, b, reduction="none")}
OF_SCORES = {
    "with logits": lambda a, b: F.binary_cross_entropy_with_logits(a, b, reduction="none"),
    "with weighted logits": lambda a, b: F.binary_cross_entropy_with_logits(
        a, b, reduction="none", pos_weight=torch.full_like(a, 3)
    ),
    # Beyond these bounds PyTorch's overflows in float64 too.
    "soft_margin_loss": lambda a, b: F.soft_margin_loss(a.clamp(-700, 700), b.detach() * 2 - 1, reduction="none"),
    "hinge_embedding_loss": lambda a, b: F.hinge_embedding_loss(a, (b > 0.5) * 2.0 - 1, reduction="none"),
}
REDUCTIONS = named(torch, "sum mean prod amax amin var std logsumexp softmax log_softmax cumsum cumprod nansum")
OF_ROWS = {
    **{name: lambda x, function=function: function(x, 1) for name, function in REDUCTIONS.items()},
    **{name: lambda x, name=name: getattr(torch, name)(x, 1)[0] for name in ("max", "min", "std_mean", "var_mean")},
    **{name: lambda x, name=name: getattr(torch, name)(x, 1).float() for name in ("argmax", "argmin", "any", "all")},
    **{f"norm {it}": lambda x, it=it: torch.linalg.vector_norm(x, it, 1) for it in (0, 0.5, 1, 2, 3, -1, INF, -INF)},
    "aminmax": lambda x: torch.stack(x.aminmax(dim=1)),
    "sort": lambda x: x.sort(stable=True).values,
    "sort downwards": lambda x: x.sort(stable=True, descending=True).values,
    "argsort": lambda x: x.argsort(stable=True).float(),
    "topk": lambda x: x.detach().topk(2).values,
    "least two": lambda x: x.detach().topk(2, largest=False).values,
}
LAYERS = {
    "normalize": F.normalize,
    "softmin": lambda x: F.softmin(x, 1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, torch.ones_like(x)),
    "pairwise_distance": lambda x: F.pairwise_distance(x, torch.ones_like(x)),
    "cdist": lambda x: torch.cdist(x[:, None], x.new_ones(len(x), 1, 3)),
    "layer_norm": lambda x: F.layer_norm(x.clamp(-100, 100), [3], eps=0.1),
    "rms_norm": lambda x: F.rms_norm(x.clamp(-100, 100), [3], eps=1e-6),
    "max_pool": lambda x: F.max_pool1d(x[None], 2, 1, 1),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x[:, None], (1, 2)),
    "square adaptive_max_pool": lambda x: F.adaptive_max_pool2d(F.pad(x, (1, 0), value=-2).view(-1, 2, 2), 1),
    "avg_pool": lambda x: F.avg_pool1d(x[None], 2, 1, 1),
    "lp_pool": lambda x: F.lp_pool1d(x[None], 2, 2, 1),
    "cross_entropy": lambda x: F.cross_entropy(x, first_class(x), reduction="none"),
    "smoothed cross_entropy": lambda x: F.cross_entropy(x, first_class(x), reduction="none", label_smoothing=0.1),
    "ignored cross_entropy": lambda x: F.cross_entropy(x, first_class(x) - 100, reduction="none"),
    "nll_loss": lambda x: F.nll_loss(x, first_class(x), reduction="none"),
    "multi_margin_loss": lambda x: F.multi_margin_loss(
        x.clamp(-100, 100).nan_to_num(), first_class(x), reduction="none"
    ),
    "multilabel_soft_margin_loss": lambda x: F.multilabel_soft_margin_loss(x, torch.ones_like(x), reduction="none"),
    "attention's mask": lambda x: F.scaled_dot_product_attention(
        x.new_ones(len(x), 1), x.new_ones(3, 1), torch.arange(3).to(x)[:, None], x
    ),
    "scatter_add": lambda x: torch.zeros_like(x).scatter_add(1, torch.tensor([0, 0, 2]).expand_as(x), x),
    "gather": lambda x: x.gather(1, torch.tensor([0, 0]).expand(len(x), 2)),
    "tril": lambda x: x[:, None].expand(-1, 3, 3).tril(),
    "pad": lambda x: F.pad(x, (1, -1), value=-INF),
}
FAMILIES = {
    "unary": (UNARY, POINTS[None]),
    "activations": (ACTIVATIONS, POINTS[None]),
    "binary": (BINARY, PAIRS),
    "ternary": (TERNARY, TRIPLES),
    "chances": (OF_CHANCES, CHANCES),
    "scores": (OF_SCORES, SCORES),
    "rows": (OF_ROWS, ROWS[None]),
    "layers": (LAYERS, ROWS[None]),
}


class Sweep(nn.Module):
    """Gives each function the operands plus a weight of its own, which is zero and so ends as minus the gradient."""

    def __init__(self, functions, operands):
        super().__init__()
        self.functions = functions
        # Only minus zero changes no operand when it is added.
        self.offsets = nn.ParameterList(-torch.zeros_like(operands) for _ in functions)

    def forward(self, operands):
        return [function(*(operands + offset)) for function, offset in zip(self.functions.values(), self.offsets)]


def loss_with_slope(outputs, slope):
    """Zero, with a gradient that differs from element to element, for those that are finite."""
    total = 0
    for y in outputs:
        factors = slope * (1 + torch.arange(y.numel()).view(y.shape) % 3 / 4)
        total = total + torch.where(y.isfinite(), (y - y.detach()) * factors, 0).sum()
    return total


def results_of(module, operands, slope):
    outputs = module(operands)
    gradients = torch.autograd.grad(loss_with_slope(outputs, slope), module.offsets, materialize_grads=True)
    return [(y.detach().float(), gradient.float()) for y, gradient in zip(outputs, gradients)]


def results_without_subnormals(module, operands, slope):
    torch.set_flush_denormal(True)
    try:
        return results_of(module, operands, slope)
    finally:
        torch.set_flush_denormal(False)


def faults(name, operands, got, references, is_compared):
    expected, exact, _ = references
    agrees, is_exact, is_flushed = (torch.isclose(got, it, rtol=2e-4, atol=1e-6, equal_nan=True) for it in references)
    is_wrong = is_compared & ~agrees & ~(is_exact & exact.isfinite()) & ~is_flushed
    for place in map(tuple, is_wrong.nonzero()[:4].tolist()):
        sample = next(at for at, size in zip(place, got.shape) if size == operands.shape[1])
        at = [float(f"{it:.3g}") for it in operands[:, sample].flatten()]
        yield f"{name}{place} at {at}: {got[place]:.6g}, not {expected[place]:.6g} ({is_wrong.sum()} in all)"


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_at_the_edges(family, monkeypatch):
    """Where PyTorch overflows or cancels in float32, its float64 counts too, and so does its result when it takes
    subnormal numbers for zero, as a driver may. Where its gradient is NaN, any other does."""
    # oneDNN's answers depend on the processor: with AVX-512 its gelu(inf) is NaN.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    functions, operands = FAMILIES[family]
    module, found = Sweep(functions, operands), []
    eager, double = copy.deepcopy(module), copy.deepcopy(module).double()
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    trainer = tenure.Trainer(module, (operands, torch.ones(())), loss=loss_with_slope, optimizer=optimizer)
    has_nan = operands.isnan().any(0, keepdim=True)
    has_nan = has_nan.any(2, keepdim=True) if operands.ndim == 3 else has_nan
    # A slope of zero is what a mask leaves.
    for slope in torch.ones(()), torch.zeros(()):
        module.load_state_dict(eager.state_dict())
        _, outputs = trainer.step(operands, slope, return_output=True)
        references = zip(
            results_of(eager, operands, slope),
            results_of(double, operands.double(), slope),
            results_without_subnormals(eager, operands, slope),
        )
        for name, y, offset, results in zip(functions, outputs, module.offsets, references):
            values, gradients = zip(*results)
            found += faults(name, operands, y, values, slope == 1)
            name, is_compared = f"{slope:g} x gradient of {name}", ~gradients[0].isnan() & ~has_nan
            found += faults(name, operands, -offset.detach(), gradients, is_compared)
    assert not found, "\n".join(found)


def test_the_scripts_autocast_does_the_same_with_and_without_a_write_in_place():
    x, results = torch.randn(3, 8), []
    for in_place in (False, True):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(in_place), nn.Linear(8, 2))
        with torch.autocast("cpu"):
            results.append(tenure.compile(module, x)(x))
    torch.testing.assert_close(*results, rtol=0, atol=0)
