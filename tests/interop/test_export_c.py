"""The export to C, built as a user would build it and compared with the model's own run."""

import os
import random
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snn
from snn.cli import main
from snn.data.dataset import Preprocess
from snn.errors import InputError
from snn.interop.c import layers as c_layers
from snn.interop.c import native
from snn.models import Network
from snn.models.container import Residual
from snn.models.spec import Targets
from snn.registry import PARTS
from tests.own_neurons import Adapting, Burst, Ternary

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
STRICT = "-std=c99 -pedantic -Wall -Wextra -Wshadow -Wdouble-promotion -Werror -trigraphs"
SANITISERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
DRIVER = """
#include <stdio.h>
#include "net.h"
static net_state state;
int main(void) {
    float x[NET_INPUTS], y[NET_OUTPUTS];
    net_reset(&state);
    while (fread(x, sizeof x, 1, stdin) && !net_step(&state, x, y)) fwrite(y, sizeof y, 1, stdout);
    fprintf(stderr, "%zu", sizeof state);
    return 0;
}
"""
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _unoptimised(monkeypatch):
    monkeypatch.setattr(native, "_FLAGS", (*native._FLAGS, "-O0"))


def built(driver, source="net.c", flags=SANITISERS):
    Path("main.c").write_text(driver)
    subprocess.run(["cc", *STRICT.split(), *flags.split(), "main.c", f"./{source}", "-lm", "-o", "main"], check=True)
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # That part does not work in every container.
    return partial(subprocess.run, "./main", capture_output=True, check=True, env=environment)


def lively(model):
    """In eval mode, with norms that differ by step and channel, and neurons that fire."""
    model.use_reference()
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, snn.Norm | nn.BatchNorm2d):
                for values in layer.parameters():
                    values.uniform_(0.8, 1.6)
    snn.recalibrate_norms(model, [2 * torch.randn(model.timesteps, 8, *model.input_shape)])
    return model.eval()


def check(model, exact=False):
    """Export it, and run a longer sequence than the export's own check did, under the sanitisers."""
    written = snn.export(model, "net.c", input="sequence")
    assert "never fired" not in written.check
    x = 2 * torch.randn(model.max_steps or 3 * model.timesteps, 1, *model.input_shape)
    done = built(DRIVER)(input=x.numpy().tobytes())
    with torch.no_grad():
        expected = model(x, per_step=True)
    assert expected.std(0).any()
    outputs = torch.tensor(np.frombuffer(done.stdout, np.float32)).view(expected.shape)
    assert_close(outputs, expected, **({"atol": 0, "rtol": 0} if exact else {"atol": 1e-4, "rtol": 1e-4}))
    assert f" {int(done.stderr):,} bytes of RAM" in str(written)
    return written


def chain(shape, *layers, timesteps=4):
    return lively(Network({f"layer{n}": layer for n, layer in enumerate(layers)}, shape, timesteps))


class Wavy(snn.StepNeuron):
    """It takes each primitive, the step's index, and tensors that it has not declared."""

    variables = 2

    def __init__(self, **options):
        super().__init__(**options)
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, 6))
        self.register_buffer("inverted", torch.arange(6) % 2 == 0)

    def step(self, x, state, threshold, leak, t):
        u, w = state
        wave = x.sin() + u.cos() * x.erf() - (x.abs() + 1).sqrt().log() + (-u.abs()).exp() + torch.fmod(t, 3) / 4
        wave = torch.where(self.inverted, -wave, wave)
        charge = leak * u + self.gain.exp2() * wave + (x.abs() + 1).log2() - (w >= 0.5) * 0.1
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold), u)

    def initial_state(self, x):
        return torch.zeros_like(x) + self.gain.detach(), torch.full_like(x, -0.5)


def sequences():
    return chain(
        (5,),
        snn.DeltaEncoder(0.5),
        snn.DelayedLinear(5, 6, max_delay=3),
        Wavy(norm=snn.BatchNorm(6)),
        nn.Linear(6, 7),
        snn.Recurrent(snn.AdLIF(7, norm=snn.TdBN(7)), 7, feedback=nn.Linear(7, 7)),
        snn.Dropout(0.2),
        nn.Linear(7, 3),
        snn.LeakyIntegrator(channels=3, learn_leak=True, unit_gain=True),
    )


def images():
    branch = snn.Sequential(snn.OverTime(nn.Conv2d(4, 4, 3, padding=1, groups=2)), snn.LIF(norm=snn.BNTT(4, 4)))
    return chain(
        (2, 9, 8),
        snn.OverTime(nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(2, 0), dilation=(2, 1))),
        snn.LIF(norm=snn.BNTT(4, 4), channels=4, threshold_steps=4),
        Residual(branch, snn.Sequential()),
        snn.OverTime(nn.MaxPool2d(2, 1), nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(3, 2, 1, True, False)),
        snn.Recurrent(snn.LIF(threshold=0.5), 4),
        snn.OverTime(nn.Flatten(), nn.Linear(48, 3)),
    )


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.same = nn.Conv2d(2, 3, (2, 4), padding="same", bias=False)
        self.up, self.norm = nn.ConvTranspose2d(5, 5, 3, 2, 1, 1, groups=5), nn.BatchNorm2d(5)
        self.mirror = nn.Conv2d(5, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        x = self.mirror(self.norm(self.up(torch.cat([self.same(x).relu(), x], 1))))
        x = nn.functional.adaptive_avg_pool2d(x, (3, 4))
        return (3 * (x - x.flip(2)) + 1).reshape(-1, 4, 6)


def odd():
    """It ends in a feature map."""
    feedback = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.LeakyReLU(0.3, inplace=True), nn.Sigmoid())
    return chain((2, 4, 3), snn.OverTime(Odd()), snn.Recurrent(Ternary(), 4, feedback), nn.Tanh(), nn.Linear(6, 2))


def shared():
    neuron, pool = snn.LIF(threshold=0.2), snn.OverTime(nn.AdaptiveMaxPool3d((1, 2, 1)), nn.Flatten())
    relu = snn.Activation(nn.GELU(), snn.OverTime(nn.BatchNorm1d(6)))
    return chain((1, 3, 5, 3), snn.OverTime(nn.Conv3d(1, 3, 2)), neuron, pool, relu, nn.Linear(6, 16), neuron)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("_unoptimised")
@pytest.mark.parametrize("make", [sequences, images, odd, slow(shared)])
def test_it_computes_what_the_model_does(make):
    check(make())


@pytest.mark.slow
@pytest.mark.parametrize(
    "neuron", [*sorted(PARTS["neuron"].keys() - {"psn", "converted", "quantized_relu"}), Burst, Adapting]
)
def test_every_neuron(neuron):
    kind = PARTS["neuron"].get(neuron, neuron)
    make = kind if issubclass(kind, snn.Stateful) else lambda norm: snn.Activation(kind(), norm)
    check(lively(snn.models.mlp(6, (), 3, hidden=[24], neuron=make, norm=snn.BatchNorm)))


@pytest.mark.slow
@pytest.mark.parametrize("norm", sorted(PARTS["norm"]))
def test_every_norm(norm):
    check(lively(snn.models.rsnn(6, (), 3, hidden=[24], norm=PARTS["norm"][norm])))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vgg9_bntt", "sew_resnet18", "ms_resnet18", "resnet19", "plif_net", "fast_cnn"])
@pytest.mark.usefixtures("_unoptimised")
def test_every_convolutional_family(name):
    check(lively(PARTS["model"][name](2, 32, 3, timesteps=2, width=1 / 32)))


def small(**facts):
    model = chain((2,), nn.Linear(2, 8), snn.LIF(threshold=0.3, norm=snn.BNTT(8, 4)), nn.Linear(8, 3))
    for name, value in facts.items():
        setattr(model, name, value)
    return model


@pytest.mark.usefixtures("_unoptimised")
def test_text_stays_text_and_the_input_is_scaled():
    names = ('a "b" \\ */ /* ??/ ??=\n', "Größe 猫\t1", "%s {0} \\x41")
    model = Network({"0 */ é\n#error": nn.Linear(2, 3), "int": snn.LIF()}, (2,), 2)
    model.classes, model.preprocess = names, Preprocess((0.2, 0.6), (0.5, 0.25), pixels=True, axes=0)
    snn.export(model, "2 ré*seau.v1.c", input="static")
    driver = """
    #include <stdio.h>
    #include "2 ré*seau.v1.h"
    int main(void) {
        float x[2];
        net_2_r_seau_v1_scale((const uint8_t[]){255, 0}, x);
        for (int k = 0; k < 3; k++) printf("%s|", net_2_r_seau_v1_classes[k]);
        printf("%.3f %.3f", (double)x[0], (double)x[1]);
    }
    """
    assert built(driver, "2 ré*seau.v1.c", "")().stdout.decode() == "|".join([*names, "1.600 -2.400"])
    assert snn.Native("2 ré*seau.v1.c").step(torch.zeros(2)).shape == (3,)


@pytest.mark.parametrize("name", ['a"b.c', "a\\b.c", "a??=.c", "a\nb.c", "net.h", "net"])
def test_a_name_that_no_include_can_hold_is_refused(name):
    with pytest.raises(InputError, match="cannot name C files"):
        snn.export(small(), name, "c", input="sequence")
    assert not [*Path().iterdir()]


def test_native_streams_a_regression_and_checks_each_call():
    model = small(targets=Targets(True, (1.0, -200.0, 3.0), (2.0, 50.0, 0.1)))
    model.preprocess = Preprocess((1.7e9, 0.0), (10.0, 1.0), pixels=False, axes=0)
    snn.export(model, "out/net.c")
    assert "const double *raw" in Path("out/net.h").read_text()
    engine, other, x = snn.Native("out/net.c"), snn.Native("out/net.c"), torch.randn(4, 1, 2)
    for form in (lambda x: x, lambda x: x[0].double(), lambda x: x.repeat_interleave(2, 1)[None, :, ::2]):
        engine.reset()
        steps = [engine.step(form(frame)) for frame in x]
        assert steps[0].shape == (*form(x[0]).shape[:-1], 3)
        assert_close(torch.stack(steps).view(4, 1, 3), model(x))
    assert_close(other.step(x[0]), model(x)[0])
    for wrong, reason in ((x[0], "call reset"), (x, r"got \[4, 1, 2\]"), (x[0].long(), "int64"), ([0.0, 1.0], "list")):
        with pytest.raises(InputError, match=reason):
            engine.step(wrong)
    with pytest.raises(InputError, match="got ndarray"):
        engine.step(x[0].numpy())


@pytest.mark.usefixtures("_unoptimised")
def test_only_what_was_exported_is_built_or_replaced():
    Path("net.h").write_text("mine")
    with pytest.raises(InputError, match=r"net\.h is in the way"):
        snn.export(small(), "net.c", input="sequence")
    assert not Path("net.c").exists()
    snn.export(small(), "net.c", input="sequence", force=True)
    earlier = Path("net.h").read_bytes()
    snn.export(small(), "net.c", input="sequence")
    for path in (Path("net.c"), Path("net.h")):
        path.write_bytes((contents := path.read_bytes()) + b"\n")
        with pytest.raises(InputError, match=f"{path.name} is edited"):
            snn.Native("net.c")
        path.write_bytes(contents)
    Path("net.h").write_bytes(earlier)
    with pytest.raises(RuntimeError, match="another export"):
        snn.Native("net.c")
    with pytest.raises(InputError, match="Cannot read"):
        snn.Native("absent.c")


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc -m64")
    with pytest.raises(InputError, match="no-such-cc was not found"):
        snn.export(small(), "net.c", input="sequence")


@pytest.mark.usefixtures("_unoptimised")
def test_a_wrong_export_is_not_written(monkeypatch):
    monkeypatch.setattr(c_layers, "_per_axis", lambda *_: [2])
    with pytest.raises(RuntimeError, match="outputs of layer1 differ"):
        snn.export(chain((2, 5), snn.OverTime(nn.Conv1d(2, 3, 3, padding=1)), snn.LIF()), "net.c", input="sequence")
    assert not [*Path().iterdir()]


@pytest.mark.usefixtures("_unoptimised")
def test_the_check_outlasts_the_delays(monkeypatch):
    late = snn.DelayedLinear(2, 3, max_delay=9, learn_delays=False)
    late.delay.fill_(9)
    monkeypatch.setattr(c_layers, "_stored_weight", lambda weight: (-weight, None))
    with pytest.raises(RuntimeError, match="logits differ"):
        snn.export(chain((2,), late, timesteps=2), "net.c", input="sequence")


@pytest.mark.usefixtures("_unoptimised")
def test_channels_share_the_tables_of_an_upsampling():
    def tables(channels):
        check(chain((channels, 3, 4), snn.OverTime(nn.Upsample((7, 5), mode="bilinear"), nn.ConstantPad2d(1, 0.5))))
        return re.findall(r"static const .*", Path("net.c").read_text())

    assert tables(1) == tables(5)


class Noisy(snn.LIF):
    def step(self, x, state, threshold, leak):
        return super().step(x + torch.randn_like(x), state, threshold, leak)


class Unfused(snn.LIF):
    def step(self, x, state, threshold, leak):
        return super().step(x.cumsum(1), state, threshold, leak)


class Primed(snn.LIF):
    def initial_state(self, x):
        return (x,)


class PrimedWhenStrong(snn.LIF):
    def initial_state(self, x):
        return ((x - 100).relu(),)


class Clipped(snn.LIF):
    def forward(self, x, **options):
        return super().forward(x.clamp(-100, 100), **options)


def hooked():
    (layer := snn.Sequential(snn.LIF())).register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(-100, 100))
    return layer


class Previous(snn.Stateful):
    def scan(self, x, state=None):
        return x.roll(1, 0), None


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (partial(snn.PSN, 4), "PSN is no snn.StepNeuron"),
        (Noisy, "draws random numbers"),
        (Unfused, "uses cumsum"),
        (Primed, "initial state depends"),
        (PrimedWhenStrong, "initial state depends"),
        (Clipped, "a forward of its own"),
        (hooked, "a hook"),
        (Previous, "cannot follow the state of Previous"),
        (lambda: snn.OverTime(nn.LayerNorm(3)), "no C for layer_norm"),
    ],
)
def test_what_has_no_c_is_refused_by_name(layer, reason):
    with pytest.raises(InputError, match=f"layer0 cannot be written in C: .*{reason}"):
        snn.export(chain((3,), layer()), "net.c", input="sequence")


@pytest.mark.usefixtures("_unoptimised")
def test_the_command_counts_the_bytes(capsys):
    snn.save(small(), "model.pt", classes=["a", "b", "cé"], preprocess=(0, 1))
    main(["export", "model.pt", "--format", "c", "--input", "sequence", "--output", "net.c"])
    weights, biases, norm, names = 2 * 8 + 8 * 3, 8 + 3, 2 * 4 * 8, 3 * (4 + 1) + 5
    flash, ram = 4 * (weights + biases + norm) + names, 4 * (1 + 3 * 8)  # the step, currents, membranes and spikes
    assert f"{flash} bytes of flash besides its code, and {ram} bytes of RAM" in capsys.readouterr().out


def quantized(model, **options):
    return snn.quantize(model, [2 * torch.randn(model.timesteps, 16, *model.input_shape)], **options).eval()


def temporal(neuron=snn.CubaLIF):
    return chain(
        (5,),
        snn.DelayedLinear(5, 12, max_delay=3),
        snn.LIF(norm=snn.BatchNorm(12), reset="hard"),
        nn.Linear(12, 9),
        snn.Recurrent(neuron(norm=snn.BatchNorm(9)), 9),
        nn.Linear(9, 3),
        snn.LeakyIntegrator(channels=3, learn_leak=True),
        timesteps=8,
    )


@pytest.mark.usefixtures("_unoptimised")
@pytest.mark.parametrize(
    "make",
    [
        temporal,
        slow(partial(temporal, snn.ALIF), id="alif"),
        slow(partial(temporal, partial(snn.AdLIF, 9)), id="adlif"),
        slow(lambda: lively(snn.models.vgg9_bntt(2, 16, 3, timesteps=3, width=1 / 16)), id="vgg"),
        slow(lambda: lively(snn.models.sew_resnet18(2, 8, 3, timesteps=3, width=1 / 32)), id="sew"),
        slow(lambda: lively(snn.models.ms_resnet18(2, 8, 3, timesteps=3, width=1 / 32)), id="ms"),
    ],
)
def test_an_integer_network_is_exact(make):
    assert "\n0 of " in check(quantized(make(), integer=True), exact=True).check
    assert "const float" not in Path("net.c").read_text().replace("const float *", "")


@pytest.mark.usefixtures("_unoptimised")
def test_an_integer_network_makes_no_step_on_nan():
    snn.export(model := quantized(small(), integer=True), "net.c", input="sequence")
    engine, x = snn.Native("net.c"), torch.tensor([[1, -2], [torch.inf, 1e30], [0.5, -torch.inf], [2, 1]])[:, None]
    for frame, expected in zip(x, model(x, per_step=True), strict=True):
        with pytest.raises(InputError, match="NaN"):
            engine.step(torch.tensor([1.0, torch.nan]))
        assert torch.equal(engine.step(frame), expected)


@pytest.mark.usefixtures("_unoptimised")
def test_a_quantised_weight_takes_a_byte():
    snn.export(quantized(temporal(), bits=4), "net.c", input="sequence")
    tables = re.findall(r"static const (\w+) \w+_weight\[(\d+)\]", Path("net.c").read_text())
    assert [(kind.lstrip("u"), int(size)) for kind, size in tables] == [("int8_t", n) for n in (60, 108, 81, 27)]


@pytest.mark.slow
def test_a_converted_network_with_paths():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 3, padding=1), nn.Linear(8, 3)

        def forward(self, x):
            x = self.first(x).relu()
            return self.last(torch.cat([x, (x + self.second(x)).relu()], 1).mean((2, 3)))

    check(snn.convert(Block(), [torch.randn(32, 2, 6, 6)], timesteps=4).eval())


@pytest.mark.usefixtures("_unoptimised")
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18))
def test_windows_of_any_geometry(seed):
    draw, axes = random.Random(seed), 1 + seed % 3

    def sizes(low, high):
        return tuple(draw.randint(low, high) for _ in range(axes))

    def of(kind):
        return getattr(nn, f"{kind}{axes}d")

    options = {"stride": sizes(1, 2), "padding": sizes(0, 2), "dilation": sizes(1, 2), "groups": draw.choice([1, 2])}
    synapse = of(draw.choice(["Conv", "ConvTranspose"]))(2, 4, sizes(1, 3), **options)
    window = {"kernel_size": sizes(2, 3), "stride": sizes(1, 3), "padding": sizes(0, 1), "ceil_mode": seed % 4 == 0}
    pool = of("MaxPool" if seed % 2 else "AvgPool")(**window)
    check(chain((2, *sizes(9, 11)), snn.OverTime(synapse, pool), timesteps=2))
