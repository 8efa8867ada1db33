"""All contenders of a case compute the same function, and the same gradients."""

import pytest
import torch

import snn
from benchmarks import networks, neurons, steps
from benchmarks.cases import PACKAGES, PEERS, TITLES, Case
from snn.cli import main
from snn.config.build import build_model

ROUNDING = {"rtol": 1e-7, "atol": 1e-10}
# The libraries and torch.compile differ from the loop only in the neurons, of which these kinds have every form.
NEURONS = {"SpikingJelly": ("sew", "spike-driven", "vgg4", "conv-recurrent", "sltt"), "compiled": ("sltt",)}
NEURONS["snnTorch"] = NEURONS["SpikingJelly"]


@pytest.fixture(autouse=True)
def _compile_without_code_generation(monkeypatch):
    """The graphs are captured whole and differentiated, as in the benchmark. C++ for them would take minutes."""
    original = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **rest: original(function, **rest, backend="aot_eager")
    )
    monkeypatch.setattr(networks.Noisy, "sigma", 0.0)
    # The peer sets these for the whole process.
    names = "recompile_limit specialize_float specialize_int force_parameter_static_shapes"
    names += " force_nn_module_property_static_shapes"
    with (
        torch._dynamo.config.patch({name: getattr(torch._dynamo.config, name) for name in names.split()}),
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=False),
        torch.fx.experimental._config.patch(use_duck_shape=True),
    ):
        yield


def drawn(kind):
    case = Case(kind, seed=1, tiny=True)
    given = steps.placed(networks.problem(case), torch.float64)
    for layer in given.model.modules():
        if hasattr(layer, "backend"):
            layer.backend = "reference"
    return case, given


def results(name, kind, monkeypatch):
    """The outputs, and the gradients of the synapses' weights or else of the input."""
    monkeypatch.setattr(steps, "backend_in_use", lambda *_: "cpu")
    case, given = drawn(kind)
    model = given.model if name == "snn" else steps.peer_model(name, case, given.model)
    output = (steps.ours(case, given, kind) if name == "snn" else steps.peer(case, model, given.x))()
    assert output.std((0, 1)).max() > 0
    norms = {weight for layer in model.modules() if isinstance(layer, snn.Norm) for weight in layer.parameters()}
    learnt = [weight for weight in model.parameters() if weight.dim() > 1 and weight not in norms] or [given.x]
    gradients = [weight.grad for weight in learnt if model.training]
    assert not gradients or gradients[0].any()
    return output, gradients


def pairs():
    for kind in TITLES:
        for name in (*PEERS, "memopt"):
            if Case(kind).takes(name):
                quick = name == "loop" or kind in NEURONS.get(name, ())
                yield pytest.param(kind, name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "name"), list(pairs()))
def test_a_peer_computes_what_snn_does(kind, name, monkeypatch):
    pytest.importorskip(PACKAGES.get(name, "torch"))
    torch.testing.assert_close(results(name, kind, monkeypatch), results("snn", kind, monkeypatch), **ROUNDING)


def test_another_surrogate_is_noticed(monkeypatch):
    monkeypatch.setattr(neurons, "slope", lambda *arguments, slope=neurons.slope: 1.01 * slope(*arguments))
    with pytest.raises(AssertionError, match="not close"):
        test_a_peer_computes_what_snn_does("small", "loop", monkeypatch)


def test_a_peer_draws_as_much_noise(monkeypatch):
    monkeypatch.setattr(networks.Noisy, "sigma", 0.25)
    case, given = drawn("noise")
    x = torch.zeros(20, 500, 10, dtype=torch.float64, requires_grad=True)  # Only noise can make these fire.
    theirs = steps.peer(case, steps.peer_model("loop", case, given.model), x)()
    assert theirs.mean().item() == pytest.approx(given.model(x).mean().item(), rel=0.15)
    assert theirs.mean() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adaptive", "recurrent"])
def test_jax_finds_the_same_gradients(kind):
    jax = pytest.importorskip("jax")
    from benchmarks.jax_scan import in_jax

    case, given = drawn(kind)
    with jax.enable_x64():
        theirs = {key: torch.tensor(grad.tolist()) for key, grad in in_jax(given.model, given.x)().items()}
    steps.ours(case, given, kind)()
    learnt = dict(given.model.named_parameters()) | ({"x": given.x} if given.x.requires_grad else {})
    torch.testing.assert_close(theirs, {key: value.grad.float() for key, value in learnt.items()})


def test_a_seed_fixes_the_network_and_another_changes_it():
    first, again, other = (networks.problem(Case("small", seed)) for seed in (1, 1, 2))
    torch.testing.assert_close((first.model.state_dict(), first.x), (again.model.state_dict(), again.x))
    assert first.sizes == again.sizes != other.sizes


@pytest.mark.parametrize("option", ["lif", "alif"])
def test_our_vgg_is_that_of_the_command_line(option, configs):
    main(["train", f"neuron={option}", "model.width=0.0625", "device=cpu"])
    theirs = build_model(configs[0], (3, 32, 32), 10)
    ours = networks.problem(Case("vgg4", tiny=True), option).model
    assert repr(ours) == repr(theirs)
    assert [key for key, _ in ours.named_parameters()] == [key for key, _ in theirs.named_parameters()]
