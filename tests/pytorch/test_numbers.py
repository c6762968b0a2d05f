"""Faults that users of other tools reported, and their neighbours."""

import copy
import math

import numpy as np
import onnx
import pytest
import tenure
import torch
from harness import TENURE, execute
from onnx import helper
from torch import nn, tensor
from torch.nn import functional as F

INF, NAN = math.inf, math.nan


class Function(nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function = function
        self.weight = None if weight is None else nn.Parameter(weight.clone())

    def forward(self, *inputs):
        return self.function(*inputs) if self.weight is None else self.function(self.weight * inputs[0])


def compiled(function, *inputs):
    return tenure.compile(function if isinstance(function, nn.Module) else Function(function), inputs)(*inputs)


def assert_as_eager(function, *inputs):
    with torch.no_grad():
        expected = function(*(it.clone() for it in inputs))
    torch.testing.assert_close(compiled(function, *inputs), expected, equal_nan=True)


def assert_trains_as_eager(module, x, target, loss, reference=None, budget=None, **options):
    """One SGD step gives the same loss, weights and buffers."""
    reference = reference or copy.deepcopy(module)
    sgd = lambda it: torch.optim.SGD(it.parameters(), lr=0.5, **options)
    trainer = tenure.Trainer(module, (x, target), loss=loss, optimizer=sgd(module), budget=budget)
    got, expected = trainer.step(x, target), loss(reference(x), target)
    expected.backward()
    sgd(reference).step()
    assert got == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    torch.testing.assert_close(dict(trainer.state_dict()), dict(reference.state_dict()), rtol=1e-4, atol=1e-5)
    return trainer


def assert_gradient_as_eager(function, at, **options):
    assert_trains_as_eager(Function(function, at), torch.ones_like(at), None, lambda y, _: y.sum(), **options)


def run(folder, *arguments):
    return execute(TENURE, "run", *arguments, "-o", "out", cwd=folder)


def result(folder, done, name="y"):
    assert done.returncode == 0, done.stderr
    return np.load(folder / "out" / f"{name}.npy")


def start_operator(folder, operator, opset, inputs, **attributes):
    names = [f"x{number}" for number in range(len(inputs))]
    types = [helper.np_dtype_to_tensor_dtype(it.dtype) for it in inputs]
    declared = [helper.make_tensor_value_info(*it) for it in zip(names, types, (it.shape for it in inputs))]
    node = helper.make_node(operator, names, ["y"], **attributes)
    graph = helper.make_graph([node], "case", declared, [helper.make_tensor_value_info("y", types[0], None)])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), folder / "m.onnx")
    for name, array in zip(names, inputs):
        np.save(folder / f"{name}.npy", array)
    return run(folder, "m.onnx", *(f"{name}.npy" for name in names))


def operator(folder, *arguments, **attributes):
    return result(folder, start_operator(folder, *arguments, **attributes))


def resnet_error(folder, rename):
    import torchvision
    from safetensors.torch import save_file

    model, x = torchvision.models.resnet18(num_classes=3).eval(), torch.randn(1, 3, 32, 32)
    save_file(dict(rename(model)), folder / "w.safetensors")
    np.save(folder / "x.npy", x.numpy())
    done = run(folder, "resnet18", "x.npy", "--weights", "w.safetensors")
    if done.returncode == 0:
        np.testing.assert_allclose(result(folder, done, "output"), model(x).detach().numpy(), atol=1e-4)
    return done.stderr if done.returncode else None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Offset(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale, self.offset = function, nn.Parameter(torch.ones(2)), nn.Parameter(tensor([2.2, 3.2]))

    def forward(self, x):
        return x * self.scale + self.function(self.offset)


def token_job(loss, **options):
    module = nn.Sequential(nn.Embedding(50, 8, padding_idx=0), nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 50))
    ids, labels = torch.randint(50, (2, 16, 24))
    labels[torch.arange(24) >= torch.arange(16)[:, None] * 5 % 24] = -100
    return assert_trains_as_eager(module, ids, labels, loss, **options)


def test_gradient_of_log1p_and_expm1_stays_finite_far_from_zero():
    assert_gradient_as_eager(lambda w: torch.log1p(w.exp()), tensor([45.0, 1]))


def test_soft_margin_gradient_of_a_confident_mistake_is_finite():
    assert_gradient_as_eager(lambda w: F.soft_margin_loss(w, tensor([-1.0, 1])), tensor([50.0, 0]))


def test_integer_floor_division_keeps_its_sign_near_the_types_limit():
    assert_as_eager(lambda x: x // 1000, tensor([-32768, -32500, 32767, -1], dtype=torch.int16))


def test_floor_division_by_an_infinity_of_the_other_sign_is_minus_one():
    assert_as_eager(torch.floor_divide, tensor([-5.0, 5]), tensor([INF, INF]))


def test_a_float_power_that_is_whole_is_exact():
    assert_as_eager(lambda x: (x**0.5).long(), tensor([169.0, 625, 2500]))


def test_onnx_pow_that_is_whole_is_exact(tmp_path):
    assert operator(tmp_path, "Pow", 15, [np.float32([169, 625]), np.float32([0.5, 0.5])]).tolist() == [13, 25]


def test_the_logarithm_of_a_power_of_its_base_is_exact():
    assert_as_eager(lambda x: (x.log2().floor(), x.log2().ceil()), tensor([8192.0, 32768]))


def test_a_negative_index_that_torch_refuses_is_refused():
    with pytest.raises(tenure.Error):
        compiled(lambda scores, labels: scores.gather(1, labels), torch.arange(200.0)[None], tensor([[-100]]))


def test_one_hot_refuses_a_class_out_of_range():
    with pytest.raises(tenure.Error):
        compiled(lambda labels: F.one_hot(labels, 3), tensor([1, 3]))


def test_binary_cross_entropy_refuses_what_is_no_probability():
    with pytest.raises(tenure.Error, match="not between 0 and 1"):
        compiled(F.binary_cross_entropy, tensor([1.5]), tensor([1.0]))


def test_a_weight_behind_rounding_still_decays():
    assert_trains_as_eager(Offset(torch.round), torch.ones(1, 2), torch.zeros(1, 2), F.mse_loss, weight_decay=0.1)


def test_nan_sorts_above_infinity():
    assert_as_eager(lambda x: x.sort().values, tensor([NAN, INF, 1]))


def test_integer_pow_with_a_large_exponent_wraps_exactly(tmp_path):
    assert operator(tmp_path, "Pow", 15, [np.int32([3, 3]), np.int32([34, 40])]).tolist() == [-217042295, 689956897]


def test_minus_one_to_a_large_odd_power_is_minus_one(tmp_path):
    assert operator(tmp_path, "Pow", 15, [np.int32([-1]), np.int32([2**24 + 1])]).tolist() == [-1]


def test_opset_6_training_mode_is_followed_or_refused(tmp_path):
    x, one, zero = np.arange(8, dtype="f").reshape(2, 2, 2), np.ones(2, "f"), np.zeros(2, "f")
    done = start_operator(tmp_path, "BatchNormalization", 6, [x, one, zero, zero, one], is_test=0)
    if "is_test" not in done.stderr:
        np.testing.assert_allclose(
            result(tmp_path, done), F.batch_norm(tensor(x), None, None, training=True), atol=1e-4
        )


def test_a_tie_with_a_tensor_bound_shares_the_gradient():
    assert_gradient_as_eager(lambda w: w[0].clamp(w[1], w[2]), tensor([[0.0], [0], [1]]))


def test_a_constant_beyond_32_bits_works_or_its_line_is_named():
    try:
        assert_as_eager(lambda x: x.masked_fill(x == 0, torch.iinfo(torch.long).max).amin(), tensor([0, 4, 2]))
    except tenure.errors.TraceError as error:
        assert "masked_fill" in str(error)


def test_wrapped_weights_load_or_are_not_called_another_architecture(tmp_path):
    error = resnet_error(tmp_path, lambda model: torch.optim.swa_utils.AveragedModel(model).state_dict())
    assert error is None or "n_averaged" in error


def test_a_measure_names_the_loss_that_needs_all_rows():
    trainer = token_job(lambda y, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten()), budget="64KiB")
    assert not any("``" in it for it in trainer.plan.measures)
    assert any("`cross_entropy at test_numbers.py:" in it for it in trainer.plan.measures), trainer.plan.measures


def test_batch_norm_without_momentum_trains():
    assert_trains_as_eager(nn.BatchNorm1d(3, momentum=None), torch.randn(5, 3), torch.randn(5, 3), F.mse_loss)


def test_logarithms_quotients_and_powers_that_are_whole_are_exact():
    def function(x):
        twos, tens, counts = 2 ** x[:253].sub(127), 10 ** x[:15].sub(5), x.view(-1, 1)
        near = torch.cat([twos[127:146] + 1, twos[127:146] - 1])
        logarithms = [twos.log2(), tens.log10(), near.log2().floor(), near.log2().ceil()]
        return [twos, tens, *logarithms, counts * x / x, counts * 49 / 49, (x * x).sqrt(), (x * x) ** 1.5, x**3.0]

    x = torch.arange(1.0, 254)
    torch.testing.assert_close(compiled(function, x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32])
def test_integer_arithmetic_at_the_ends_of_its_type(dtype):
    def function(a, b):
        return [a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a ** b.clamp(min=0), a**7, -a, a.abs()]

    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = tensor([low, low + 1, low // 2, -3, -2, -1, 0, 1, 2, 3, 100, high - 1, high]).to(dtype)
    a, b = torch.cartesian_prod(values, values[values != 0]).T
    # That one quotient stops a processor.
    assert_as_eager(function, a, torch.where((a == low) & (b == -1), 1, b))


def test_a_negative_integer_power_is_truncated():
    assert_as_eager(torch.pow, tensor([1, -1, -1, 2, -2]), tensor([-3, -3, -4, -1, -1]))


def test_a_quotient_beyond_32_bits_is_refused():
    with pytest.raises(tenure.Error, match="does not fit the device's 32 bits"):
        compiled(torch.floor_divide, tensor([-(2**31)]), tensor([-1]))


def test_shrink_keeps_the_digits_of_integers(tmp_path):
    x = np.int32([2**30 + 1, -(2**30) - 1, 2, -2, 1, 0])
    expected = np.where(x < -1.5, x + 2.5, np.where(x > 1.5, x - 2.5, 0)).astype(np.int32)
    assert operator(tmp_path, "Shrink", 9, [x], bias=2.5, lambd=1.5).tolist() == expected.tolist()


@pytest.mark.parametrize("is_test", [0, 1])
def test_opset_6_dropout_follows_is_test(tmp_path, is_test):
    y = operator(tmp_path, "Dropout", 6, [np.ones(4000, "f")], ratio=0.75, is_test=is_test)
    assert set(y) == ({1} if is_test else {0, 4}) and abs(y.mean() - 1) < 0.15


REFUSING_NEGATIVES = {
    "index_select": lambda x, at: x.index_select(0, at),
    "scatter": lambda x, at: x.scatter(0, at, 1.0),
    "scatter_add": lambda x, at: x.scatter_add(0, at, x),
    "index_add": lambda x, at: x.index_add(0, at, x[:2], alpha=2),
    "index_copy": lambda x, at: x.index_copy(0, at, x[:2]),
    "embedding": lambda x, at: F.embedding(at, x[:, None]),
    "one_hot": lambda x, at: F.one_hot(at, 3) * x,
}


@pytest.mark.parametrize("name", REFUSING_NEGATIVES)
@pytest.mark.parametrize("is_in_a_layer", [False, True])
def test_an_index_that_torch_refuses_names_the_users_line(name, is_in_a_layer):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Function(function)

        def forward(self, x, at):
            return self.inner(x, at) if is_in_a_layer else function(x, at)

    function, x = REFUSING_NEGATIVES[name], torch.arange(1.0, 4)
    model = tenure.compile(Outer(), (x, tensor([2, 0])))
    torch.testing.assert_close(model(x, tensor([2, 0])), function(x, tensor([2, 0])))
    for wrong in tensor([0, -1]), tensor([3, 0]):
        with pytest.raises((RuntimeError, IndexError)):
            function(x, wrong)
        with pytest.raises(tenure.Error, match=f"{name} at test_numbers.py:{function.__code__.co_firstlineno}"):
            model(x, wrong)


def test_an_overflow_in_half_precision_names_its_layer():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 4))
    nn.init.constant_(module[1].weight, 6e4), nn.init.constant_(module[0].bias, 9)
    with pytest.raises(tenure.Error, match=r'`1` gives a value above 65,504.*\n  try precision="f32"'):
        tenure.compile(module, torch.zeros(4, 4), precision="f16")(torch.zeros(4, 4))
