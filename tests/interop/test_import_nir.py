import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snn
from snn.cli import main
from snn.data.dataset import Preprocess
from snn.errors import InputError
from snn.models.spec import Targets
from snn.neurons.base import neuron_layers

nir = pytest.importorskip("nir")

DT = 1e-3
pytestmark = pytest.mark.usefixtures("_seeded")


@pytest.fixture
def _seeded():
    torch.manual_seed(0)


def euler(graph, x, dt, late=(), soft=False):
    """NIR's equations as they are published, in float64. The edges in ``late`` carry the step before."""
    state, before, steps = {}, {}, []

    def apply(name, node, x):
        p = {k: torch.tensor(v).double() for k, v in vars(node).items() if isinstance(v, np.ndarray)}
        kind, (v, i, past) = type(node).__name__, state.get(name, (0 * x, 0 * x, []))
        if kind in ("Linear", "Affine"):
            return (p["weight"] @ x[..., None])[..., 0] + p.get("bias", 0)
        if kind.startswith("Conv"):
            geometry = (np.array(getattr(node, key)).tolist() for key in ("stride", "padding", "dilation", "groups"))
            return getattr(F, kind.lower())(x, p["weight"], p["bias"], *geometry)
        if kind.endswith("Pool2d"):
            mean = F.avg_pool2d(x, *(tuple(each) for each in (node.kernel_size, node.stride, node.padding)))
            return mean * (p["kernel_size"].prod() if kind == "SumPool2d" else 1)
        if kind == "Flatten":
            return x.flatten(node.start_dim + (node.start_dim >= 0), node.end_dim)
        if kind == "Delay":
            state[name] = v, i, (past := [x, *past])
            return sum(earlier * ((p["delay"] / dt).round() == lag) for lag, earlier in enumerate(past))
        if "r" not in p:
            return (x > p["threshold"]).double() if kind == "Threshold" else x * p.get("scale", 1)
        i = i + dt / p["tau_syn"] * (p["w_in"] * x - i) if "tau_syn" in p else x
        tau = p.get("tau", p.get("tau_mem"))
        y = v = v + (dt * p["r"] * i if tau is None else dt / tau * (p["v_leak"] - v + p["r"] * i))
        if "v_threshold" in p:
            y = (v > p["v_threshold"]).double()
            v = v - y * p["v_threshold"] if soft else torch.where(y > 0, p["v_reset"], v)
        state[name] = v, i, past
        return y

    def value(name):
        if name not in now:
            terms = [before.get(a, 0) if (a, b) in late else value(a) for a, b in graph.edges if b == name]
            now[name] = apply(name, graph.nodes[name], sum(terms))
        return now[name]

    for step in x.double():
        now = {"input": step}
        before = {name: value(name) for name in graph.nodes}
        steps.append(now["output"])
    return torch.stack(steps).float()


def between(low, high, *shape):
    return torch.empty(shape).uniform_(low, high).numpy()


def neuron(kind, *shape, vary=(), **fixed):
    """The values in ``vary`` differ from neuron to neuron."""
    leaky = {"tau_syn": 3 * DT, "tau_mem": 4 * DT, "w_in": 2} if "Cuba" in kind else {"tau": 4 * DT}
    values = leaky | {"r": 3, "v_leak": 0} if "L" in kind else {"r": 0.7 / DT}
    values |= {"v_threshold": 0.5, "v_reset": 0} if kind.endswith("F") else {}
    spread = {key: between(*(0.6, 1.4) if key in vary else (1, 1), *shape) for key in values}
    return getattr(nir, kind)(**{key: value * spread[key] for key, value in (values | fixed).items()})


def affine(before, after):
    return nir.Affine(between(-0.6, 0.9, after, before), between(-0.2, 0.4, after))


def conv(before, after, size, groups=1):
    kind = (nir.Conv1d, nir.Conv2d)[len(size) - 1]
    weight = between(-0.4, 0.5, after, before // groups, *[3] * len(size))
    return kind(size if len(size) > 1 else size[0], weight, 1, 1, 1, groups, between(-0.1, 0.1, after))


def graph_of(shape, edges, **nodes):
    """``edges`` are paths of names, between commas."""
    paths = [path.split() for path in edges.split(",")]
    ends = {"input": nir.Input(np.array(shape)), "output": nir.Output(np.array([1]))}
    pairs = [pair for path in paths for pair in pairwise(path)]
    return nir.NIRGraph(nodes | ends, pairs, metadata={}, type_check=False)


def chain(shape, *nodes):
    names = [f"n{number}" for number in range(len(nodes))]
    return graph_of(shape, f"input {' '.join(names)} output", **dict(zip(names, nodes, strict=True)))


def flatten(start=0):
    return nir.Flatten(np.array([1, 1, 1]), start, -1)


def pool(kind):
    return getattr(nir, kind)(np.array([2, 2]), np.array([2, 2]), np.array([0, 0]))


def recurrent(kind="CubaLIF"):
    nodes = {"fc": affine(4, 6), "a": neuron(kind, 6), "w": affine(6, 6), "out": affine(6, 3)}
    return graph_of([4], "input fc a w a out output", **nodes)


def two_layers(edges, **nodes):
    nodes |= {"fc": affine(4, 5), "a": neuron("LIF", 5), "ab": affine(5, 5), "b": neuron("CubaLIF", 5)}
    return graph_of([4], edges, **nodes)


EVERY = ("tau", "tau_syn", "tau_mem", "r", "w_in", "v_leak", "v_threshold", "v_reset")
GRAPHS = {
    **{
        kind: lambda kind=kind: (chain([4], affine(4, 6), neuron(kind, 6)), ())
        for kind in ("I", "IF", "LI", "LIF", "CubaLI", "CubaLIF")
    },
    "each its own": lambda: (
        chain(
            [4],
            *(affine(4, 6), neuron("LIF", 6, vary=EVERY)),
            *(affine(6, 6), neuron("CubaLIF", 6, vary=EVERY, v_leak=0.2, v_reset=-0.3)),
            *(affine(6, 3), neuron("LI", 3, vary=EVERY, v_leak=0.1)),
        ),
        (),
    ),
    "time constants that float32 cannot tell apart": lambda: (
        chain([4], affine(4, 2), neuron("LIF", 2, tau=np.float32([10, 10.00001]), r=1e4)),
        (),
    ),
    "thresholds of any sign": lambda: (
        chain([4], affine(4, 4), neuron("LIF", 4, v_threshold=np.float32([-0.5, 0, 1e-4, 2]))),
        (),
    ),
    "maps": lambda: (
        chain(
            [2, 4, 8],
            *(conv(2, 4, (4, 8), groups=2), neuron("IF", 4, 4, 8), pool("SumPool2d")),
            *(neuron("LIF", 4, 2, 4, vary=EVERY), pool("AvgPool2d"), flatten(1)),
            *(conv(4, 3, (2,)), flatten(), nir.Linear(between(-1, 1, 2, 6))),
        ),
        (),
    ),
    "scale, delay, threshold": lambda: (
        chain(
            [2, 3],
            *(nir.Scale(between(1, 2, 2, 3)), nir.Delay(DT * np.float32([[0, 1, 2], [5, 3, 0]]))),
            nir.Threshold(between(0, 1, 2, 3)),
        ),
        (),
    ),
    "sums": lambda: (two_layers("input fc a ab b output, a b, fc b, a output"), ()),
    "recurrent": lambda: (recurrent(), [("w", "a")]),
    "recurrent maps": lambda: (
        graph_of([2, 3, 3], "input a w a output", a=neuron("LIF", 2, 3, 3), w=conv(2, 2, (3, 3))),
        [("w", "a")],
    ),
    "long cycle": lambda: (
        two_layers("input fc a ab b back d a, b output", back=affine(5, 5), d=nir.Delay(np.full(5, 2 * DT))),
        [("d", "a")],
    ),
    "cycle in a cycle": lambda: (
        two_layers("input fc a ab b w b back a, a output", back=affine(5, 5), w=affine(5, 5)),
        [("w", "b"), ("back", "a")],
    ),
}


def sequence(graph):
    return torch.randn(12, 3, *graph.nodes["input"].input_type["input"]) + 0.3


def stored(graph, path="a.nir"):
    nir.write(path, graph)
    return path


def plain(model):
    model.use_reference()
    return model


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_runs_and_streams_as_its_equations_say(name):
    graph, late = GRAPHS[name]()
    x, model = sequence(graph), plain(snn.from_nir(graph, DT))
    expected, (first, state) = euler(graph, x, DT, late), snn.scan(model, x[:5])
    assert expected.std(0).max() > 0.01
    assert_close(torch.cat([first, snn.scan(model, x[5:], state)[0]]), expected, atol=1e-4, rtol=1e-4)


QUICK = ("each its own", "maps", "recurrent", "long cycle")


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in GRAPHS if n not in QUICK)])
def test_a_file_is_saved_and_exported_again(name, tmp_path):
    graph, late = GRAPHS[name]()
    x, model = sequence(graph), plain(snn.from_nir(stored(graph, tmp_path / "a.nir"), DT))
    expected = euler(graph, x, DT, late)
    snn.save(model, tmp_path / "a.pt")
    again = plain(snn.load(tmp_path / "a.pt"))
    again.timesteps = 3
    twice = plain(snn.from_nir(snn.export(again, tmp_path / "b.nir").path))
    assert twice.dt == DT
    assert_close(twice(x, per_step=True), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", [6, 161, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(7, 161))])
def test_any_wiring(seed, tmp_path):
    """Each edge back leads to a node that all paths from the input pass, so it alone closes its cycle."""
    torch.manual_seed(seed)
    draw, names, nodes = np.random.default_rng(seed), [f"n{n}" for n in range(8)], {}
    for name in names:
        kind = draw.choice(["IF", "LIF", "CubaLIF", "LI", "Scale", "Delay", *["Affine"] * 5])
        others = {"Affine": affine(3, 3), "Scale": nir.Scale(between(0.5, 1, 3)), "Delay": nir.Delay(np.full(3, DT))}
        nodes[name] = others.get(kind) or neuron(kind, 3, vary=EVERY[: draw.integers(8)])
    skips = {(a, a + draw.integers(2, 4)) for a in draw.integers(0, 5, draw.integers(3))}
    passed = [n for n in range(8) if not any(a < n < b for a, b in skips)]
    late = {(names[draw.integers(to, 8)], names[to]) for to in draw.choice(passed, draw.integers(3))}
    edges = [f"input {' '.join(names)} output", *(f"n{a} n{b}" for a, b in skips), *map(" ".join, late)]
    graph = graph_of([3], ",".join(edges), **nodes)
    x, model = sequence(graph), plain(snn.from_nir(graph, DT))
    model.timesteps = 3
    for network in (model, plain(snn.from_nir(snn.export(model, tmp_path / "a.nir").path))):
        assert_close(network(x, per_step=True), euler(graph, x, DT, late), atol=1e-3, rtol=1e-3)


def test_the_kernels_run_it_and_give_the_reference_gradients():
    graph, x = recurrent(), torch.randn(12, 3, 4)
    fused, reference = snn.from_nir(graph, DT), plain(snn.from_nir(graph, DT))
    assert fused.a.backend_for(torch.zeros(12, 3, 6)) == "cpu"
    assert_close(fused(x, per_step=True), euler(graph, x, DT, [("w", "a")]))
    grads = [torch.autograd.grad(model(x).square().sum(), model.parameters()) for model in (fused, reference)]
    assert all(grad.any() for grad in grads[0])
    assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_usual_nodes_become_usual_layers():
    nodes = [node for kind in ("IF", "LIF", "CubaLIF", "LI") for node in (affine(4, 4), neuron(kind, 4))]
    kinds = [type(layer) for layer in snn.from_nir(chain([4], *nodes), DT).children()]
    assert kinds[2::2] == [snn.IF, snn.LIF, snn.CubaLIF, snn.LeakyIntegrator]


def test_an_import_draws_no_random_number():
    graph, before = recurrent(), torch.get_rng_state()
    snn.from_nir(graph, DT)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_soft_reset_subtracts():
    graph = chain([4], affine(4, 6), neuron("IF", 6), affine(6, 6), neuron("CubaLIF", 6, vary=EVERY, v_reset=-1))
    x = sequence(graph)
    assert_close(plain(snn.from_nir(graph, DT, "soft"))(x, per_step=True), euler(graph, x, DT, soft=True))
    assert not torch.equal(euler(graph, x, DT), euler(graph, x, DT, soft=True))


def test_weights_on_the_last_axis():
    graph = chain([2, 4], nir.Affine(between(-1, 1, 2, 3, 4), between(-1, 1, 2, 3)), neuron("LIF", 2, 3), affine(3, 2))
    x = sequence(graph)
    assert_close(plain(snn.from_nir(graph, DT))(x, per_step=True), euler(graph, x, DT))


def test_nesting_names_and_order_mean_nothing(tmp_path):
    flat = recurrent()
    inner = graph_of([6], "input forward training forward output", forward=flat.nodes["a"], training=flat.nodes["w"])
    inner.nodes["misnamed"] = inner.nodes.pop("forward")  # as in a graph of the NIR paper
    middle = graph_of([6], "input z.1 output", **{"z.1": inner})
    nested = graph_of([4], "z eval output, input to z", z=middle, to=flat.nodes["fc"], eval=flat.nodes["out"])
    x, model = sequence(flat), plain(snn.from_nir(stored(nested, tmp_path / "a.nir"), DT))
    assert [type(layer) for layer in neuron_layers(model).values()] == [snn.Recurrent]
    assert_close(model(x, per_step=True), euler(flat, x, DT, [("w", "a")]))


def test_a_cycle_with_two_entries_closes_at_both_and_says_so(caplog):
    snn.from_nir(GRAPHS["cycle in a cycle"]()[0], DT)
    assert not caplog.text
    graph = two_layers("input fc a ab b ba a output, fc b", ba=affine(5, 5))
    x = sequence(graph)
    assert_close(plain(snn.from_nir(graph, DT))(x, per_step=True), euler(graph, x, DT, [("ab", "b"), ("ba", "a")]))
    assert "several entries" in caplog.text
    assert "('ab', 'b')" in caplog.text


def test_norse_agrees_on_a_recurrent_graph():
    norse, graph = pytest.importorskip("norse.torch"), recurrent()
    x, theirs, state = sequence(graph), norse.from_nir(graph, dt=DT), None
    for step, ours in zip(x, plain(snn.from_nir(graph, DT))(x, per_step=True), strict=True):
        scores, state = theirs(step, state)
        assert_close(ours, scores)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: chain([4], affine(5, 2)), r"node n0 \(Affine\), which gets \[4\]"),
        (lambda: chain([4], neuron("LIF", 3)), r"n0 .* has the shape \[3\]"),
        (lambda: chain([4], neuron("LIF", 4, tau=DT / 10)), "tau is 0.0001 s, but a step has dt=0.001"),
        (lambda: chain([4], neuron("IF", 4, v_threshold=np.nan)), "v_threshold holds NaN"),
        (lambda: chain([4], nir.Delay(np.full(4, -1.0))), "negative"),
        (lambda: chain([4], nir.Delay(np.full(4, 1e6))), "over the limit"),
        (lambda: chain([2, 3], neuron("LIF", 3, 2)), r"n0 .* has the shape \[3, 2\]"),
        (lambda: chain([30_000, 30_000], flatten()), r"input has the shape \[30000, 30000\]"),
        (lambda: graph_of([4], "input a input, a output", a=affine(4, 4)), "edge leads into its input"),
        (lambda: graph_of([4], "input a output a", a=affine(4, 4)), "or out of its output"),
        (lambda: graph_of([4], "input ghost output"), "names ghost"),
        (lambda: graph_of([4], "input a, b output", a=affine(4, 4), b=affine(4, 4)), "no path leads from its input"),
        (lambda: graph_of([4], "input a output, input output", a=affine(4, 1)), r"shapes \[1\] and \[4\]"),
        (lambda: graph_of([4], "input output, input b", b=nir.Output(np.array([4]))), "2 Output nodes"),
    ],
)
def test_a_wrong_graph_is_refused_with_its_fault(make, reason, tmp_path):
    with pytest.raises(InputError, match=rf"a\.nir .*{reason}"):
        snn.from_nir(stored(make(), tmp_path / "a.nir"), DT)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    h5py, path = pytest.importorskip("h5py"), stored(recurrent(), tmp_path / "a.nir")
    whole = path.read_bytes()
    with h5py.File(path, "r+") as file:
        del file["node/nodes/a/type"]
        file["node/nodes/a/type"] = "Izhikevich"
    with pytest.raises(InputError, match=r"a \(Izhikevich\).* knows no node of this type"):
        snn.from_nir(path, DT)
    with h5py.File(path, "w") as file:
        file["labels"] = [1]
    for contents in (path.read_bytes(), whole[: len(whole) // 2], b"", b"<html>"):
        path.write_bytes(contents)
        with pytest.raises(InputError, match=r"a\.nir is damaged, or is no NIR graph"):
            snn.from_nir(path, DT)
    with pytest.raises(InputError, match="is no file"):
        snn.from_nir(tmp_path / "b.nir", DT)


@pytest.mark.parametrize("fault", ["other file", "soft link", "circle", "raw file", "virtual", "huge"])
def test_only_values_that_are_in_the_file_are_read(fault, tmp_path):
    h5py, name = pytest.importorskip("h5py"), "node/nodes/fc/bias"
    path, other = (str(stored(recurrent(), tmp_path / file)) for file in ("a.nir", "b.nir"))
    with h5py.File(path, "r+") as file:
        del file[name]
        if fault == "raw file":
            file.create_dataset(name, (6,), "u1", external=[(other, 0, 6)])
        elif fault == "virtual":
            (layout := h5py.VirtualLayout((6,), "f4"))[:] = h5py.VirtualSource(other, name, (6,))
            file.create_virtual_dataset(name, layout)
        elif fault == "huge":
            file.create_dataset(name, (10**6, 10**6), "f4", chunks=True)
        else:
            links = {"other file": h5py.ExternalLink(other, name), "soft link": h5py.SoftLink("/node")}
            file[name] = links.get(fault, file["node"])
    with pytest.raises(InputError, match=r"a\.nir is damaged.*(is a link|bias are not in the file)"):
        snn.from_nir(path, DT)


def test_values_for_each_pixel_are_refused_in_c(tmp_path):
    model = snn.from_nir(chain([2, 3], neuron("LIF", 2, 3, vary=EVERY)), DT)
    with pytest.raises(InputError, match="n0 cannot be written in C: its neurons have values for each pixel"):
        snn.export(model, tmp_path / "a.c")


@pytest.mark.parametrize(
    ("targets", "shape"), [(Targets(kind="multilabel"), [2]), (Targets(size=(3, 3), kind="segmentation"), [2, 3, 3])]
)
def test_an_export_comes_back_with_its_task(targets, shape, tmp_path):
    model = snn.models.Network({"a": lif()}, shape, 2)
    model.targets = targets
    graph = nir.read(snn.export(model, tmp_path / "a.nir", input="static").path)
    graph.metadata["note"] = "of another tool"
    assert snn.from_nir(graph).targets == targets


def test_images_are_only_divided_by_255(tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(tmp_path)
    x, readout = torch.randint(256, (48, 1, 4, 4), dtype=torch.uint8), affine(16, 2)
    graph = chain([1, 4, 4], flatten(), readout)
    readout.bias -= euler(graph, x[None] / 255, DT)[0].mean(0).numpy()
    x, y = x.numpy(), euler(graph, x[None] / 255, DT)[0].argmax(1).numpy()
    np.savez("data.npz", x_train=x[:16], y_train=y[:16], x_test=x[16:], y_test=y[16:])
    data = ["data=arrays", "data.root=data.npz", "data.layout=NCHW", "timesteps=2"]
    main(["eval", stored(graph), *data, *KEYS, "--json", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["test_accuracy"] == 1
    main(train := ["train", "finetune=a.nir", *data, *KEYS, "trainer.epochs=1", "optimizer=sgd", "run_dir=run"])
    Path("a.nir").unlink()
    main(train)  # A run that has begun needs the file no more.
    assert snn.load("run").preprocess == Preprocess((0.0,), (1.0,), pixels=True)
    snn.export("run", "b.nir", input="sequence")  # The file lacks the encoder, whichever that was.
    assert "takes encoded sequences" in refusal(main, ["eval", "b.nir", *data])


@pytest.fixture
def task(tmp_path, monkeypatch):
    """A graph in ``a.nir``, and sequences whose labels are its own answers under a soft reset."""
    monkeypatch.chdir(tmp_path)
    graph, x = recurrent("LIF"), torch.randn(9, 64, 4) + 2 * torch.randn(64, 4)
    graph.nodes["out"].bias -= euler(graph, x, DT, [("w", "a")], soft=True).mean((0, 1)).numpy()
    logits = euler(graph, x, DT, [("w", "a")], soft=True).mean(0)
    inputs, labels = x.transpose(0, 1).numpy(), logits.argmax(1).numpy()
    np.savez("data.npz", x_train=inputs[:40], y_train=labels[:40], x_test=inputs[40:], y_test=labels[40:])
    np.save("one.npy", inputs[0])
    stored(graph)
    return logits


KEYS = [f"model.dt={DT}", "model.reset=soft"]
DATA = ["data=arrays", "data.root=data.npz", "data.layout=NTF", "backend=reference"]


def test_the_commands_take_a_graph(task, refusal):
    main(["eval", "a.nir", *DATA, *KEYS, "--json", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["test_accuracy"] == 1
    main(["predict", "a.nir", "one.npy", *KEYS, "--json", "one.json"])
    (answer,) = json.loads(Path("one.json").read_text())
    assert [answer["probabilities"][name] for name in "012"] == pytest.approx(task[0].softmax(0).tolist(), abs=1e-5)
    assert "Give model.dt in seconds" in refusal(main, ["eval", "a.nir", *DATA])
    assert "model.reset=subtract is not an option" in refusal(main, ["eval", "a.nir", "model.reset=subtract"])
    stored(chain([1, 28, 28], flatten(), affine(784, 10)), "b.nir")
    assert "Give that as timesteps" in refusal(main, ["eval", "b.nir", "data=fashion_sample", *KEYS])


def test_a_graph_is_fine_tuned(task):
    main(["train", "finetune=a.nir", *DATA, *KEYS, "trainer.epochs=1", "optimizer=sgd", "run_dir=run"])
    before, after = snn.from_nir("a.nir", DT, "soft"), snn.load("run")
    assert (after.dt, after.a.neuron.reset, after.timesteps) == (DT, "soft", 9)
    assert 0 < (after.a.feedback.weight - before.a.feedback.weight).abs().max() < 0.1
    config = {"data": "arrays", "data.root": "data.npz", "data.layout": "NTF", "trainer.epochs": 0, "run_dir": "given"}
    run = snn.fit(config, model=plain(before))
    assert (run.results["test_accuracy"], run.model.timesteps) == (1, 9)


def lif(**options):
    return snn.LIF(0.5, reset="hard", **options)


def with_own_values(layer):
    layer.threshold.data.uniform_(0.3, 0.8)
    return layer


MODELS = {
    "recurrent": lambda: (
        [4],
        nn.Linear(4, 6),
        snn.Recurrent(snn.CubaLIF(0.5, reset="hard", norm=snn.BatchNorm(6)), 6, nn.Linear(6, 6)),
        nn.Linear(6, 3),
        snn.LeakyIntegrator(0.8, unit_gain=True),
    ),
    "each its own": lambda: (
        [4],
        nn.Linear(4, 4),
        with_own_values(lif(leak=torch.tensor([0.0, 0.5, 0.9, 1.0]), channels=4)),
        snn.PLIF(0.2, torch.tensor([1.5, 2, 3, 4])),
        snn.LeakyIntegrator(0.7, channels=4, learn_leak=True),
    ),
    "residual": lambda: (
        [2, 4, 4],
        snn.models.container.Residual(
            snn.Sequential(lif(), snn.OverTime(nn.Conv2d(2, 2, 3, padding=1, groups=2))), snn.Sequential()
        ),
        snn.models.container.Residual(snn.Sequential(), snn.Sequential()),
        snn.Recurrent(lif(leak=0.8), 2),
        snn.OverTime(nn.Flatten(), nn.Linear(32, 3)),
        snn.LeakyIntegrator(1.0),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_the_equations_of_its_model(name, tmp_path):
    shape, *layers = MODELS[name]()
    model = plain(snn.models.Network({f"l{n}": layer for n, layer in enumerate(layers)}, shape, 4).eval())
    graph, x = nir.read(snn.export(model, tmp_path / "a.nir", input="sequence").path), torch.randn(12, 3, *shape)
    late, expected = [edge for edge in graph.edges if edge[0].endswith("feedback")], model(x, per_step=True)
    assert expected.std(1).max() > 0.01
    assert_close(euler(graph, x, float(graph.metadata["dt"]), late), expected, atol=1e-4, rtol=1e-4)
    if name == "recurrent":  # Norse has no LI node.
        norse, state = pytest.importorskip("norse.torch"), None
        del graph.nodes["l3"]
        graph.edges = [*(edge for edge in graph.edges if "l3" not in edge), ("l2", "output")]
        theirs, steps = norse.from_nir(graph, dt=1e-4), []
        for step in x:
            scores, state = theirs(step, state)
            steps.append(scores)
        assert_close(model.l3(torch.stack(steps)), expected, atol=1e-4, rtol=1e-4)
