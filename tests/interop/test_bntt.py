import pickle
import zipfile

import numpy as np
import pytest
import torch

import snn
from snn.errors import InputError

# What the script published with Kim and Panda (2021) computes at its commit bdf5250, in float64, on `recorded_case`.
EVAL_LOGITS = [
    [-0.4305173364, -0.361168815, -0.0464934324, 0.1001788376, 0.3870217397,
     -0.2456604365, -0.1666574081, 0.136268622, 0.213001979, -0.0750309132],
    [-0.6460432413, -0.2126614271, 0.0947713317, 0.4150072529, 0.5694014578,
     -0.2511056447, 0.0331000739, 0.4191019563, 0.158216033, 0.3753485855],
    [-0.0673440717, 0.1097312931, 0.0444931218, 0.0050913821, 0.6816636251,
     -0.2939480886, 0.5093939721, 0.3013446023, 0.2906586966, 0.12859313],
    [-0.5158666496, -0.1734640961, -0.6093093937, -0.0462861726, -0.1260498703,
     0.1625786906, 0.0869992516, 0.197025708, 0.4955744173, 0.1460504514],
]  # fmt: skip
TRAIN_LOGITS = [
    [-1.2010307033, -1.3747634818, 0.2666843358, -0.5018989245, -0.8610499328,
     -1.7567478775, -0.5004106414, 0.4276530133, 0.5210654662, -0.3337619695],
    [0.2829448319, -0.4243004702, 0.3388106878, -0.1475357541, 1.4181637881,
     -1.4291769805, -0.1252079987, -0.4111467322, -0.2612297586, -1.5194826076],
    [-1.4643398955, -1.6088483134, 0.5095147616, 0.8961586758, 1.3783126573,
     -0.3649887518, 1.7790702514, 0.5967644374, 1.5140368503, -1.0187273896],
    [0.3808312156, 0.2977446726, 1.3481684234, -1.1318367471, 1.8680213475,
     -1.4624185113, 0.4293451779, -0.7111591006, 0.0154661636, -2.3746646452],
]  # fmt: skip
LOSS = 3.0334620505938985
WEIGHT_GRAD_NORMS = [
    0.002240324189583799, 0.00923423642689271, 0.03185129941582048, 0.10070414053557757, 0.34502691457491047,
    1.051681797203336, 2.6479909339972707, 6.804023266112696, 5.7485753059224765,
]  # fmt: skip
EVAL_LOGITS_AFTER = [
    [-0.346273272, -0.0489828013, 0.0320828661, -0.225128426, 0.1875267354,
     0.0796217773, -0.2535328177, 0.6146282402, 0.2574698331, 0.0435264235],
    [-0.4202715853, 0.0393997254, 0.2196699599, 0.0505574667, 0.2973573242,
     -0.0040160031, -0.0233440803, 0.034872371, -0.0191374812, 0.0481620524],
    [0.0409137427, 0.0380720437, -0.1138785922, 0.0380630345, -0.075034503,
     0.0748705902, 0.4095798474, -0.0418727423, 0.5087367556, 0.0945033799],
    [-0.2248857326, -0.2298189097, 0.159022877, -0.0545505501, 0.2771723975,
     0.0226785716, 0.3133726475, -0.0653992221, 0.1401627761, 0.2302155988],
]  # fmt: skip

VGG9 = ([64, 64, 128, 128, 256, 256, 256], 16, 1024)
VGG11 = ([64, 128, 256, 256, 512, 512, 512, 512], 1, 4096)


def their_weights(layout=VGG9, shrink=16, rng=None):
    """A state dict in the authors' layout for 3 steps and 10 classes, with the widths divided by ``shrink``."""
    rng = rng or np.random.RandomState(0)
    widths, pixels, hidden = [width // shrink for width in layout[0]], layout[1], layout[2] // shrink
    layers = [(f"conv{i + 1}", f"bntt{i + 1}", (width, [3, *widths][i], 3, 3)) for i, width in enumerate(widths)]
    layers += [("fc1", "bntt_fc", (hidden, widths[-1] * pixels)), ("fc2", None, (10, hidden))]
    arrays = {}
    for synapse, norm, shape in layers:
        limit = 2 * (6 / (sum(shape[:2]) * np.prod(shape[2:]))) ** 0.5
        arrays[f"{synapse}.weight"] = rng.uniform(-limit, limit, shape)
        for t in range(3 if norm else 0):
            arrays |= {
                f"{norm}.{t}.weight": rng.uniform(0.5, 1.5, shape[0]),
                f"{norm}.{t}.running_mean": rng.normal(0, 0.1, shape[0]),
                f"{norm}.{t}.running_var": rng.uniform(0.3, 0.9, shape[0]),
                f"{norm}.{t}.num_batches_tracked": 7,
            }
    return {key: torch.as_tensor(value) for key, value in arrays.items()}


@pytest.fixture(scope="module")
def recorded_case():
    rng = np.random.RandomState(0)
    weights = their_weights(shrink=1, rng=rng)
    spikes = rng.choice([-1.0, 0.0, 1.0], (3, 4, 3, 32, 32), p=[0.2, 0.6, 0.2])
    return weights, torch.as_tensor(spikes), torch.as_tensor(rng.randint(0, 10, 4)).long()


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def test_the_numbers_of_the_authors_script(recorded_case, backend):
    weights, spikes, labels = recorded_case
    device = "cuda" if backend == "triton" else "cpu"
    model, spikes = snn.from_bntt(weights, leak=0.95, backend=backend).to(device), spikes.to(device)
    before, logits = model(spikes), model.train()(spikes)
    loss = torch.nn.functional.cross_entropy(logits, labels.to(device))
    loss.backward()
    synapses = [module for module in model.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)]
    norms = torch.stack([synapse.weight.grad.norm() for synapse in synapses])
    ours = [before, logits, loss, norms, model.eval()(spikes)]
    for value, expected in zip(
        ours, [EVAL_LOGITS, TRAIN_LOGITS, LOSS, WEIGHT_GRAD_NORMS, EVAL_LOGITS_AFTER], strict=True
    ):
        torch.testing.assert_close(value.cpu(), torch.tensor(expected, dtype=torch.float64), rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("family", "classes", "steps", "count"), [("vgg9_bntt", 10, 25, 5_993_280), ("vgg11_bntt", 100, 30, 11_929_920)]
)
def test_the_parameter_counts_of_the_paper(family, classes, steps, count):
    with torch.device("meta"):
        model = getattr(snn.models, family)(num_classes=classes, timesteps=steps)
    assert sum(value.numel() for key, value in model.named_parameters() if not key.endswith("threshold")) == count


@pytest.mark.parametrize("core", ["core", "_core"])
def test_a_file_from_data_parallel_with_a_numpy_accuracy(tmp_path, core):
    weights = {key: value.float() for key, value in their_weights().items()}
    saved = {f"module.{key}": value for key, value in weights.items()}
    torch.save({"global_step": 9, "state_dict": saved, "accuracy": np.float64(90.5)}, tmp_path / "new.pt")
    path, name = tmp_path / "model.pth.tar", f"numpy.{core}.multiarray".encode()
    with zipfile.ZipFile(tmp_path / "new.pt") as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.namelist():
            data = source.read(entry)
            if entry.endswith("data.pkl"):
                data = data.replace(b"numpy._core.multiarray", name).replace(b"numpy.core.multiarray", name)
                assert name in data
            target.writestr(entry, data)

    state = torch.get_rng_state()
    model = snn.from_bntt(str(path), leak=0.99)
    assert torch.equal(torch.get_rng_state(), state)
    assert (model.training, type(model.encoder), model.timesteps) == (False, snn.PoissonEncoder, 3)
    assert {value.dtype for value in model.state_dict().values()} == {torch.float32}
    assert not any(key.endswith("threshold") for key, _ in model.named_parameters())
    torch.testing.assert_close(model.state_dict(), snn.from_bntt(weights, leak=0.99).state_dict(), rtol=0, atol=0)


def test_thresholds_that_were_parameters():
    values = [torch.tensor(0.5), torch.tensor([0.75]), torch.arange(1.0, 9).view(1, 8, 1, 1), torch.tensor(2**-10)]
    extra = {f"conv{i}.threshold": value for i, value in enumerate(values, 1)}
    model = snn.from_bntt(their_weights() | extra | {"fc1.threshold": values[0], "fc2.threshold": values[0]})
    for index, value in [*enumerate(values, 1), (8, values[0])]:
        lif = model.get_submodule(f"neuron{index}")
        assert lif.threshold.requires_grad
        assert torch.equal(lif.effective_threshold(), value.squeeze().double())


def test_vgg11_against_a_loop_over_its_steps():
    weights, functional = their_weights(VGG11), torch.nn.functional
    spikes, membranes, expected = torch.randn(3, 4, 3, 32, 32, dtype=torch.float64).sign(), [0] * 9, 0
    for t, x in enumerate(spikes):
        for i in range(9):
            weight, norm = (f"conv{i + 1}.weight", f"bntt{i + 1}") if i < 8 else ("fc1.weight", "bntt_fc")
            x = functional.conv2d(x, weights[weight], padding=1) if i < 8 else x.mean((2, 3)) @ weights[weight].T
            x = functional.batch_norm(x, None, None, weights[f"{norm}.{t}.weight"], training=True, eps=1e-4)
            charge = 0.99 * membranes[i] + x
            x = (charge > 1).double()
            membranes[i] = charge - x
            x = functional.avg_pool2d(x, 2) if i in (0, 1, 3, 5) else x
        expected = expected + x @ weights["fc2.weight"].T / 3
    torch.testing.assert_close(snn.from_bntt(weights, leak=0.99).train()(spikes), expected, rtol=0, atol=1e-12)


def test_the_leak_is_the_papers_for_that_many_classes_or_is_asked_for():
    def leaks(classes, **given):
        model = snn.from_bntt(their_weights() | {"fc2.weight": torch.zeros(classes, 64)}, **given)
        return {layer.leak.item() for layer in model.modules() if isinstance(layer, snn.LIF)}

    assert (leaks(10), leaks(100), leaks(100, leak=0.0), leaks(200, leak=0.9)) == ({0.95}, {0.99}, {0.0}, {0.9})
    with pytest.raises(InputError, match=r"none for 200 classes.* leak="):
        leaks(200)


def test_the_image_size_comes_from_the_weights_or_the_caller():
    weights = their_weights((VGG9[0], 9, VGG9[2]))
    assert snn.from_bntt(weights).input_shape == (3, 24, 24)
    assert snn.from_bntt(weights, image_size=28).input_shape == (3, 28, 28)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv1.weight": None}, "lacks 'conv1.weight'"),
        ({"bntt3.2.running_var": None}, "lacks 'bntt3.2.running_var'"),
        ({"bntt1.0.bias": torch.zeros(4)}, "no bntt1.0.bias"),
        ({"bntt2.3.weight": torch.ones(4)}, "no bntt2.3.weight"),
        ({"conv2.weight": torch.ones(4, 4, 5, 5)}, "size mismatch"),
        ({"conv1.weight": torch.ones(4)}, "fits neither"),
        ({"conv1.weight": "weights"}, "fits neither"),
        ({"conv2.threshold": torch.tensor(-0.5)}, "conv2.threshold=-0.5 is out of range"),
    ],
)
def test_other_layouts_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        snn.from_bntt({key: value for key, value in (their_weights() | change).items() if value is not None})


def test_files_that_are_missing_damaged_or_hold_objects(tmp_path):
    torch.save({"state_dict": their_weights(), "model": torch.nn.ReLU()}, tmp_path / "object.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "object.pt").read_bytes()[:5000])
    (tmp_path / "plain.pt").write_bytes(pickle.dumps([1]))
    for name, message in [("none", "not a file"), ("cut", "damaged"), ("plain", "damaged"), ("object", "run code")]:
        with pytest.raises(InputError, match=rf"{name}\.pt .*{message}"):
            snn.from_bntt(tmp_path / f"{name}.pt")
