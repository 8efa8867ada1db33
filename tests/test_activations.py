import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from snn.activations import LeakyReLU, QuantizedReLU, Step, TopKTanh
from snn.errors import InputError

NAN, INF = float("nan"), float("inf")
MODULES = {
    "leaky": lambda: LeakyReLU(0.3),
    "leaky_fixed": lambda: LeakyReLU(0.3, learn_slope=False),
    "step": lambda: Step(0.3),
    "quantized": lambda: QuantizedReLU(1.7, bits=3),
    "quantized_inplace": lambda: QuantizedReLU(1.7, bits=3, inplace=True),
    "topk": lambda: TopKTanh(0.3),
}


@pytest.fixture(params=MODULES)
def module(request):
    return MODULES[request.param]()


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run(function, x, grad=None):
    """The output and the input's gradient."""
    x = torch.as_tensor(x).clone().requires_grad_()
    y = function(x.clone())
    y.backward(torch.ones_like(y) if grad is None else torch.as_tensor(grad))
    return y.detach(), x.grad


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_leaky_relu_equals_prelu():
    x, grad = randn(5, 7), randn(5, 7, seed=1)
    x[0, 0] = 0
    leaky, slope = LeakyReLU(-0.2), torch.tensor([-0.2], requires_grad=True)
    assert_same(run(leaky, x, grad), run(lambda x: F.prelu(x, slope), x, grad))
    torch.testing.assert_close(leaky.slope.grad, slope.grad[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_fixed_leaky_relu_equals_torch(dtype):
    x, grad = randn(200, dtype=dtype), randn(200, seed=1, dtype=dtype)
    x[0] = 0
    assert_same(run(LeakyReLU(learn_slope=False), x, grad), run(F.leaky_relu, x, grad))


def test_leaky_relu_passes_gradcheck_twice():
    def function(x, slope):
        return torch.func.functional_call(LeakyReLU(), {"slope": slope}, x)

    inputs = randn(9, dtype=torch.float64).requires_grad_(), torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_slope_gradient_is_summed_in_float32(dtype):
    leaky = LeakyReLU()
    run(leaky, torch.full((70_001,), -1.0, dtype=dtype))
    assert leaky.slope.grad.item() == -70_001


def test_fixed_slope_is_a_buffer_under_the_same_key():
    fixed = LeakyReLU(learn_slope=False)
    fixed.load_state_dict(LeakyReLU(0.25).state_dict())
    assert not list(fixed.parameters())
    assert fixed(torch.tensor(-4.0)).item() == -1


def test_step_fires_above_the_threshold_and_has_a_relus_gradient():
    y, grad = run(Step(0.5), [-1.0, 0.0, 0.25, 0.5, 0.75], [1.0, 2.0, 3.0, 4.0, 5.0])
    assert y.tolist() == [0, 0, 0, 0, 1]
    assert grad.tolist() == [0, 0, 3, 4, 5]


def test_step_does_not_round_its_threshold_to_the_inputs_type():
    assert Step(0.3)(torch.tensor([0.3], dtype=torch.bfloat16)).item() == 1  # stored as 0.3008


@pytest.mark.parametrize("inplace", [False, True])
def test_quantized_relu_decides_the_gradient_on_the_input(inplace):
    y, grad = run(QuantizedReLU(3.0, bits=2, inplace=inplace), [-INF, -1.0, 0.0, 0.2, 1.4, 1.6, 2.9, 3.0, 4.0, INF])
    assert y.tolist() == [0, 0, 0, 0, 1, 2, 3, 3, 3, 3]
    assert grad.tolist() == [0, 0, 0, 1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(("clip", "bits"), [(6.0, 8), (0.7, 1), (1.7, 5)])
def test_quantized_relu_equals_fake_quantize(clip, bits):
    x = (torch.rand(5000, generator=torch.Generator().manual_seed(0)) * 1.2 - 0.1) * clip
    y, steps = QuantizedReLU(clip, bits)(x), 2**bits - 1
    torch.testing.assert_close(y, torch.fake_quantize_per_tensor_affine(x, clip / steps, 0, 0, steps))
    assert len(y.unique()) == 2**bits
    assert y.max() == torch.tensor(clip)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_quantized_relu_writes_to_its_input_only_when_asked(dtype):
    x = torch.tensor([-1.0, 1.25, 9.0], dtype=dtype)
    QuantizedReLU(3.0, bits=2)(x)
    assert x.tolist() == [-1, 1.25, 9]
    assert QuantizedReLU(3.0, bits=2, inplace=True)(x) is x
    assert x.tolist() == [0, 1, 3]


def test_quantized_relu_in_place_on_a_view():
    def function(x):
        QuantizedReLU(3.0, bits=2, inplace=True)(x[:2])
        return x

    y, grad = run(function, [-1.0, 1.25, -1.0])
    assert (y.tolist(), grad.tolist()) == ([0, 1, -1], [0, 1, 1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_keeping_everything_is_plain_tanh(dtype):
    x, grad = randn(6, 50, dtype=dtype), randn(6, 50, seed=1, dtype=dtype)
    assert_same(run(TopKTanh(), x, grad), run(torch.tanh, x, grad))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_topk_tanh_keeps_the_largest_input_gradients(dtype):
    x, grad = randn(20, 50, dtype=dtype).T, randn(50, 20, seed=1, dtype=dtype)
    full = run(torch.tanh, x, grad)[1]
    assert_same(run(TopKTanh(0.1), x, grad)[1], full * (full.abs() >= full.abs().flatten().topk(100).values[-1]))


@pytest.mark.parametrize(("keep", "count"), [(0.001, 1), (0.1, 1), (0.26, 3), (0.3, 3), (0.7, 7), (0.99, 10)])
def test_topk_tanh_keeps_an_exact_count_under_ties(keep, count):
    assert run(TopKTanh(keep), torch.zeros(10))[1].tolist() == [1] * count + [0] * (10 - count)


def test_topk_tanh_counts_past_float32(monkeypatch):
    counts = []
    monkeypatch.setattr("snn.activations._largest", lambda x, count: counts.append(count) or torch.tensor(True))
    run(TopKTanh(), torch.zeros(2**24 + 1, dtype=torch.bfloat16))
    assert counts[0].item() == 2**24 + 1


@pytest.mark.slow
def test_topk_tanh_sorts_past_quantiles_limit():
    assert run(TopKTanh(), torch.zeros(2**24 + 1))[1].all()


def test_topk_tanh_does_not_hide_an_overflow():
    grad = run(TopKTanh(0.5), torch.zeros(4), [9.0, -INF, 1.0, -NAN])[1]
    assert grad.isfinite().tolist() == [True, False, True, False]


def test_topk_tanh_reads_its_buffer_at_each_forward():
    tanh, x = TopKTanh(), torch.zeros(10, requires_grad=True)
    outputs = [tanh(x)]
    tanh.keep.fill_(0.5)
    outputs.append(tanh(x))
    tanh.load_state_dict({"keep": torch.tensor(0.2)})
    outputs.append(tanh(x))
    assert [torch.autograd.grad(y.sum(), x)[0].sum() for y in outputs] == [10, 5, 2]


def test_nan_in_gives_nan_out(module):
    assert module(torch.tensor([NAN, 1.0, -1.0])).isnan().tolist() == [True, False, False]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3, 2, 2)])
def test_any_shape_keeps_its_shape_and_type(module, shape):
    y, grad = run(module, randn(*shape, dtype=torch.bfloat16))
    assert (y.shape, grad.shape, y.dtype) == (shape, shape, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_under_autocast_is_float64_rounded(module, dtype):
    x, grad = randn(30, dtype=dtype), randn(30, seed=1, dtype=dtype)
    with torch.autocast("cpu", dtype):
        actual = run(module, x, grad)
    expected = [t.to(dtype) for t in run(module.double(), x.double(), grad.double())]
    torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_compiles_to_one_graph(module):
    torch.compiler.reset()
    compiled, x, grad = copy.deepcopy(module), randn(4, 9), randn(4, 9, seed=1)
    compiled.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled, x, grad), run(module, x, grad))
    torch.testing.assert_close([p.grad for p in compiled.parameters()], [p.grad for p in module.parameters()])


def test_never_reads_a_value_on_the_host(module):
    assert run(module.to("meta"), torch.empty(5, device="meta"))[1].is_meta  # meta tensors have no values to read


def test_copies_behave_the_same(module):
    x = randn(20)
    expected = run(module, x)
    assert_same(run(copy.deepcopy(module), x), expected)
    assert_same(run(pickle.loads(pickle.dumps(module)), x), expected)


def test_the_state_dict_holds_every_number(module):
    fresh, x = type(module)(), randn(50)
    fresh.load_state_dict(module.state_dict())
    assert_same(run(fresh, x), run(module, x))


@pytest.mark.parametrize("name", ["leaky_fixed", "step", "quantized", "quantized_inplace"])
def test_saves_only_a_mask(name):
    saved = MODULES[name]()(randn(100).requires_grad_().clone())
    assert [t.dtype for t in saved.grad_fn.saved_tensors if t.dim()] == [torch.bool]


def test_integer_input_is_refused(module):
    with pytest.raises(InputError, match=r"^x has dtype torch\.int64"):
        module(torch.tensor([-1, 1]))


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (LeakyReLU, "slope", NAN),
        (Step, "threshold", INF),
        (QuantizedReLU, "clip", 0),
        (QuantizedReLU, "bits", 0),
        (QuantizedReLU, "bits", 2.5),
        (QuantizedReLU, "bits", 25),
        (TopKTanh, "keep", 0),
        (TopKTanh, "keep", 1.5),
    ],
)
def test_bad_arguments_are_refused_by_name(cls, name, value):
    with pytest.raises(InputError, match=f"^{name}="):
        cls(**{name: value})
