"""E-prop's gradient, against the online equations of Bellec et al. (2020)."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn
from snn.errors import InputError
from snn.layers.introspection import has_hooks
from snn.neurons.general import GeneralLIF
from snn.seeds import seeded_generator
from tests.marks import with_slow

T, B, INPUTS, NEURONS, OUTPUTS = 40, 3, 4, 6, 2
ALPHA, RHO, KAPPA, THRESHOLD, SLOPE, SEED = 0.875, 0.95, 0.75, 0.5, 4.0, 7
EXACT = {"rtol": 1e-10, "atol": 1e-12}
X, TARGETS = torch.randn(T, B, INPUTS + OUTPUTS, generator=seeded_generator(0)).double().split([INPUTS, OUTPUTS], 2)


def network(beta=0.0, backend="auto", **readout):
    torch.manual_seed(0)
    options = {"leak": ALPHA, "surrogate": snn.surrogate.Sigmoid(SLOPE), "relative": False, "backend": backend}
    options |= {"detach_reset": False, "learn_threshold": False}
    neuron = snn.ALIF(THRESHOLD, adaptation=beta, adaptation_leak=RHO, **options) if beta else None
    layers = {
        "into": nn.Linear(INPUTS, NEURONS, bias=False),
        "hidden": snn.Recurrent(neuron or snn.LIF(THRESHOLD, **options), NEURONS),
        "out": nn.Linear(NEURONS, OUTPUTS, bias=False),
        "integrator": snn.LeakyIntegrator(KAPPA, unit_gain=True, **readout),
    }
    return snn.models.Network(layers, (INPUTS,), T).double()


@torch.no_grad()
def online(model, beta=0.0, feedback="symmetric", x=X, targets=TARGETS, kappa=KAPPA):
    """The gradients of half the squared error, forward in time and with no autograd. ``u`` is inputs and spikes."""
    weight, out = torch.cat([model.into.weight, model.hidden.feedback.weight], 1), model.out.weight
    random = torch.randn(out.shape, generator=seeded_generator(SEED, "feedback")) / NEURONS**0.5
    back = random.double() if feedback == "random" else out
    v = rise = z = psi = filtered_z = x.new_zeros(x.shape[1], NEURONS)
    epsilon = a = f = y = of_weight = of_out = 0
    for now, target in zip(x, targets, strict=True):
        u = torch.cat([now, z], 1)
        v, rise = ALPHA * (v - THRESHOLD * z) + u @ weight.T, RHO * rise + z
        distance = v - beta * rise - THRESHOLD
        z = (distance > 0).double()
        a = (RHO - beta * psi[..., None]) * a + psi[..., None] * epsilon
        epsilon = ALPHA * epsilon + u[:, None]
        psi = SLOPE * (SLOPE * distance).sigmoid() * (-SLOPE * distance).sigmoid()
        f = kappa * f + (1 - kappa) * psi[..., None] * (epsilon - beta * a)
        y, filtered_z = kappa * y + (1 - kappa) * z @ out.T, kappa * filtered_z + (1 - kappa) * z
        of_weight = of_weight + (((y - target) @ back)[..., None] * f).sum(0)
        of_out = of_out + (y - target).T @ filtered_z
    return [*of_weight.split([INPUTS, NEURONS], 1), of_out]


def loss_of(steps, targets=TARGETS):
    return (steps - targets).square().sum() / 2


def taken(model):
    grads = [layer.weight.grad for layer in (model.into, model.hidden.feedback, model.out)]
    model.zero_grad()
    return grads


def gradients(model, feedback=None, seed=SEED):
    with nullcontext() if feedback is None else snn.eprop(model, feedback, seed):
        loss_of(model(X, per_step=True)).backward()
    return taken(model)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("beta", [0.0, 0.3], ids=["lif", "alif"])
def test_the_gradient_is_that_of_the_online_equations_and_not_bptts(beta, backend):
    model = network(beta, backend)
    assert model.hidden.backend_for(model.into(X)) == backend
    bptt, symmetric, random, after = (gradients(model, feedback) for feedback in (None, "symmetric", "random", None))
    torch.testing.assert_close(symmetric, online(model, beta), **EXACT)
    torch.testing.assert_close(random, online(model, beta, "random"), **EXACT)
    for ours, *others in zip(symmetric[:2], bptt, random, strict=False):
        assert all((ours - other).norm() > 0.1 * ours.norm() for other in others)
    torch.testing.assert_close(after, bptt, rtol=0, atol=0)  # Nothing stays behind.


def test_padding_adds_nothing_and_the_readouts_leak_learns_as_under_bptt():
    model, lengths = network(learn_leak=True), torch.tensor([T, 9, 25])
    targets, kappa = TARGETS * (torch.arange(T)[:, None] < lengths)[..., None], model.integrator.effective_leak()
    (of_leak,) = torch.autograd.grad(loss_of(model(X, True, lengths=lengths), targets), model.integrator.log_tau)
    with snn.eprop(model, "random", SEED):
        loss_of(model(X, True, lengths=lengths), targets).backward()
    torch.testing.assert_close(model.integrator.log_tau.grad, of_leak, **EXACT)
    each = [online(model, 0.0, "random", X[:n, [b]], targets[:n, [b]], kappa) for b, n in enumerate(lengths)]
    torch.testing.assert_close(taken(model), [sum(grads) for grads in zip(*each, strict=True)], **EXACT)


def test_a_stream_gives_the_same():
    with snn.eprop(model := network(), "random", SEED):
        first, state = model.scan(X[:15])
        loss_of(torch.cat([first, model.scan(X[15:], state)[0]])).backward()
    torch.testing.assert_close(taken(model), online(model, feedback="random"), **EXACT)


@pytest.mark.slow
def test_a_compiled_model_follows_each_change_of_the_rule():
    compiled = torch.compile(model := network(), backend="aot_eager")
    for feedback, seed in [(None, 0), ("symmetric", 0), ("random", 0), ("random", 1), (None, 0)]:
        torch.testing.assert_close(gradients(compiled, feedback, seed), gradients(model, feedback, seed), **EXACT)


class Checkpointed(nn.Module):
    def __init__(self, body, reentrant):
        super().__init__()
        self.body, self.reentrant = body, reentrant

    def forward(self, x):
        return checkpoint(self.body, x, True, use_reentrant=self.reentrant)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("reentrant", "recorded"), [(False, False), (False, True), (True, False)])
def test_recomputation_on_another_thread_gives_the_same(reentrant, recorded, backend):
    model = Checkpointed(network(backend=backend), reentrant)
    with snn.eprop(model, "random", SEED), ThreadPoolExecutor(1) as other:  # A GPU's backward pass has its own.
        with snn.record(model, membrane=True) if recorded else nullcontext():
            loss = loss_of(model(X.clone().requires_grad_()))
        other.submit(loss.backward).result()
    torch.testing.assert_close(taken(model.body), online(model.body, feedback="random"), **EXACT)


def test_in_a_deeper_network_only_feedback_and_resets_are_cut():
    def run(model, x):
        for layer in model:
            if isinstance(layer, snn.Recurrent):
                state, spikes = None, [torch.zeros_like(x[0])]
                for now in x:
                    fired, state = layer.neuron.scan((now + layer.feedback(spikes[-1].detach()))[None], state)
                    spikes.append(fired[0])
                x = torch.stack(spikes[1:])
            else:
                x = layer(x)
        return x

    torch.manual_seed(0)
    neurons = [kind(0.3, detach_reset=False, backend="reference") for kind in (snn.CubaLIF, snn.LIF, snn.PLIF)]
    layers = [snn.Recurrent(neurons[0], 4), nn.Linear(4, 5), neurons[1], nn.Linear(5, 2), snn.Recurrent(neurons[2], 2)]
    plain = copy.deepcopy(model := snn.Sequential(*layers).double())
    for layer in plain.modules():
        layer.detach_reset = True
    loss_of(run(plain, X)).backward()
    with snn.eprop(model):
        loss_of(model(X)).backward()
    expected = [parameter.grad for parameter in plain.parameters()]
    assert expected[0].any()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected, **EXACT)


class ByHand(snn.Izhikevich):
    def step(self, x, state, threshold, leak):
        v, w = state
        h = v + self.dt * (0.04 * v**2 + 5 * v + 140 - w + self.input_gain * x)
        s = self.fire(h + 70, threshold + 70)
        return s, h, (torch.where(s > 0, self.c, h), w + self.dt * self.a * (self.b * v - w) + self.d * s)


class GeneralByHand(GeneralLIF):
    def step(self, x, state, threshold, leak, **own):
        s = self.fire(h := leak * state[0] + x, threshold)
        return s, h, (torch.where(s > 0, own["v_reset"], h), state[1])


@pytest.mark.parametrize("kinds", [(snn.Izhikevich, ByHand), (GeneralLIF, GeneralByHand)])
def test_all_of_a_reset_is_detached_and_none_of_an_adaptation(kinds):
    models = [network(), network()]
    for model, kind in zip(models, kinds, strict=True):
        neuron = kind(NEURONS, 0.5, reset="hard") if GeneralLIF in kinds else kind()
        neuron.backend, model.hidden.neuron = "reference", neuron.double()
        getattr(neuron, "v_reset", torch.empty(0)).fill_(-0.4)
    torch.testing.assert_close(*(gradients(model, "symmetric") for model in models))


def test_random_feedback_is_refused_where_the_last_synapse_is_no_readout():
    model = snn.Sequential(nn.Linear(4, 3), snn.Recurrent(snn.LIF(backend="reference"), 3))
    with pytest.raises(InputError, match=r"through 1\.feedback.*readout_name"), snn.eprop(model, "random"):
        model(X.float())
    model.append(nn.Conv1d(3, 3, 1))
    with pytest.raises(InputError, match="which 2 is not"), snn.eprop(model, "random"):
        pass


class Own(nn.Module):
    """Its readout is not its last synapse."""

    readout_name = "out"

    def __init__(self, parts):
        super().__init__()
        self.integrator, self.out, self.hidden, self.into = parts.integrator, parts.out, parts.hidden, parts.into

    def forward(self, x):
        return self.integrator(self.out(self.hidden(self.into(x))))


def test_random_feedback_is_refused_where_the_last_synapse_may_be_a_hidden_one():
    model = Own(network())
    model.readout_name = None
    with pytest.raises(InputError, match=r"into may be a hidden layer.*readout_name"), snn.eprop(model, "random"):
        pass


def squares(steps, labels):
    return loss_of(steps, 0)


@pytest.mark.parametrize("feedback", with_slow(["random", "symmetric"], "symmetric"))
def test_the_trainer_takes_that_gradient_for_a_users_network(feedback, tmp_path):
    model, x, y, grads = Own(network(0.3).float()), X.float().transpose(0, 1), torch.arange(B) % OUTPUTS, []
    config = {"rule": "eprop", "rule.feedback": feedback, "seed": SEED, "loss": squares, "precision": "fp32"}
    config |= {"trainer.epochs": 1, "data.val_fraction": 0, "data.batch_size": B, "run_dir": str(tmp_path / "run")}
    data = snn.data.from_arrays(x, y, x, y, layout="NTF")
    run = snn.fit(config, model=model, data=data, on_step=lambda _: grads.extend(taken(model)))
    expected = online(network(0.3), 0.3, feedback, run.model.preprocess(X.float()).double(), 0 * TARGETS)
    torch.testing.assert_close(grads, expected, rtol=1e-4, atol=1e-5, check_dtype=False)
    assert not has_hooks(model.out)
