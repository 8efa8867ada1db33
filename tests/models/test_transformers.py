"""The three transformers. ``tests/interop/test_spikformer.py`` holds two of them to their authors' outputs."""

import copy
import gc
import json
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.cli import main
from snn.config.build import build_model
from snn.errors import InputError
from snn.models.attention import Product
from snn.neurons.base import neuron_layers
from snn.ops import compact
from snn.optim.optimizers import adamw, muon
from tests.marks import with_slow

SMALL = {
    "spikformer": {"width": 1 / 24, "depth": 1, "heads": 2},
    "qkformer": {"width": 1 / 12, "depth": 3, "heads": 2},
    "spike_driven_transformer": {"width": 1 / 32, "depth": 1},
}
every_family = pytest.mark.parametrize("family", SMALL)
one_family_quickly = pytest.mark.parametrize("family", with_slow(SMALL, *[*SMALL][1:]))


def small(family, **options):
    torch.manual_seed(0)
    return getattr(snn.models, family)(**{"timesteps": 3, "neuron": snn.LIF} | SMALL[family] | options).double()


@pytest.fixture
def images():
    return torch.randn(4, 3, 7, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def step(model, images):
    logits = model(images)
    return logits, torch.autograd.grad(logits.sin().sum(), [*model.parameters()])


@pytest.mark.parametrize(
    ("family", "authors", "unused"),
    [
        ("spikformer", 9_330_874, 4 * 2 * 2 * 384),  # two layer norms in each block
        ("qkformer", 6_706_234, 0),
        ("spike_driven_transformer", 10_233_546, 2 * 64),  # talking_heads in each block
    ],
)
def test_it_has_the_authors_parameters(family, authors, unused):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in getattr(snn.models, family)().parameters()) == authors - unused


def test_the_spike_driven_transformer_follows_its_equations(images):
    model = snn.models.spike_driven_transformer(timesteps=3, width=1 / 32, depth=1).double()
    for norm in (module for module in model.modules() if isinstance(module, snn.BatchNorm)):
        nn.init.uniform_(norm.bias, 0.5, 1)  # So that every layer fires.
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    norms = (module for module in model.modules() if isinstance(module, snn.BatchNorm))

    def conv(x):
        norm, y = next(norms), next(convolutions)(x.flatten(0, 1))
        return F.batch_norm(y, None, None, norm.weight, norm.bias, training=True).unflatten(0, (3, -1))

    def fire(x, threshold=1.0):
        u, spikes = 0, []
        for current in x:
            h = u + (current - u) / 2
            smooth = torch.sigmoid(4 * (h - threshold))
            spikes.append((h >= threshold) + (smooth - smooth.detach()))
            u = h * (h < threshold)
        assert 0 < torch.stack(spikes).mean() < 1
        return torch.stack(spikes)

    def pool(x):
        return F.max_pool2d(x.flatten(0, 1), 3, 2, 1).unflatten(0, (3, -1))

    def equations(images):
        x = pool(conv(pool(fire(conv(fire(conv(fire(conv(images.expand(3, *images.shape))))))))))
        x = x + conv(fire(x))
        s = fire(x)
        q, k, v = fire(conv(s)), fire(conv(s)), fire(conv(s))
        x = x + conv(q * fire((k * v).sum((3, 4), keepdim=True), 0.5))
        x = x + conv(fire(conv(fire(x))))
        return model.fc[0](fire(x.mean((3, 4)))).mean(0)

    equations.parameters = model.parameters
    torch.testing.assert_close(step(model, images), step(equations, images), rtol=1e-9, atol=1e-11)


@every_family
@pytest.mark.parametrize(("neuron", "recompute"), [(snn.LIF, True), (snn.ILIF, False)])
def test_the_fusions_change_nothing(family, images, monkeypatch, neuron, recompute):
    monkeypatch.setattr(compact, "_LEAST", 0)
    model = small(family, neuron=neuron)
    reference = copy.deepcopy(model)
    reference.use_reference()
    model.recompute = recompute
    torch.testing.assert_close(step(model, images), step(reference, images), rtol=1e-9, atol=1e-11)


@every_family
def test_backward_keeps_attentions_spikes_only_as_bits(family, images, monkeypatch):
    monkeypatch.setattr(compact, "_LEAST", 0)
    model, storages = small(family), []
    for kind in Product.__subclasses__():

        def forward(self, spikes, *others, own=kind.forward):
            output = own(self, spikes, *others)
            storages.extend(weakref.ref(x.untyped_storage()) for x in (spikes, output))
            return output

        monkeypatch.setattr(kind, "forward", forward)
    gc.disable()  # Memory must go without the collector's help.
    try:
        logits = model(images)
        assert logits.requires_grad
        assert storages
        # A sum of the queries is a neuron's input, and no spikes.
        assert sum(storage() is not None for storage in storages) == (2 if family == "qkformer" else 0)
    finally:
        gc.enable()


@every_family
def test_a_hook_that_changes_a_products_output_is_respected(family, images, monkeypatch):
    monkeypatch.setattr(compact, "_LEAST", 0)
    model = small(family)
    for product in (module for module in model.modules() if isinstance(module, Product)):
        product.register_forward_hook(lambda module, args, output: 0.3 * output)
    reference = copy.deepcopy(model)
    reference.use_reference()
    torch.testing.assert_close(step(model, images), step(reference, images), rtol=1e-9, atol=1e-11)


@every_family
def test_a_stream_of_single_steps_equals_the_whole_sequence(family, images):
    model, state, steps = small(family, norm=snn.BNTT), None, []  # BNTT takes each step's own statistics.
    for _ in range(3):
        output, state = model.scan(images[None], state)
        steps.append(output)
    torch.testing.assert_close(torch.cat(steps), model(images, per_step=True))


@one_family_quickly
def test_attention_does_not_break_the_compilers_graph(family):
    def stop(graph, inputs):
        raise SystemExit

    attention = small(family, norm=None).attention1.float()
    with pytest.raises(SystemExit):
        torch.compile(attention, backend=stop, fullgraph=True)(
            torch.ones(2, 2, attention.branch.q.neuron.norm.channels, 2, 2)
        )


@every_family
@pytest.mark.parametrize(("width", "size"), [(0.001, (1, 1)), (0.037, (5, 2)), (0.1, (9, 13))])
def test_any_width_and_image_size(family, width, size):
    model = getattr(snn.models, family)(1, size, 3, timesteps=2, width=width, depth=SMALL[family]["depth"])
    model.use_reference()
    assert model(torch.randn(2, 1, *size)).shape == model(torch.randn(2, 1, 6, 3)).shape == (2, 3)


@pytest.mark.parametrize("patch_size", [1, 2, 4, 8, 16])
def test_a_token_stands_for_a_patch(patch_size):
    model = small("spikformer", patch_size=patch_size)
    with snn.record(model) as trace:
        model(torch.zeros(1, 3, 16, 32, dtype=torch.float64))
    assert trace.spikes["attention1.branch.neuron"].shape[3:] == (16 // patch_size, 32 // patch_size)


@every_family
@pytest.mark.parametrize("neuron", [snn.LIF, snn.PSN, lambda norm: snn.Recurrent(snn.LIF(norm=norm), norm.channels)])
def test_attentions_neuron_has_half_the_threshold(family, neuron):
    layers = neuron_layers(small(family, neuron=neuron))
    halved = [name for name, layer in layers.items() if layer.effective_threshold().eq(0.5).all()]
    assert halved == [f"attention{index + 1}.branch.neuron" for index in range(SMALL[family]["depth"])]


@every_family
def test_a_list_of_neurons_goes_by_the_order_of_the_layers(family):
    leaks = [index / 64 for index in range(len(neuron_layers(small(family))))]
    model = small(family, neuron=[partial(snn.LIF, leak=leak) for leak in leaks])
    assert [layer.leak.item() for layer in neuron_layers(model).values()] == leaks


@every_family
def test_muon_takes_the_blocks_matrices_and_the_position_embedding_does_not_decay(family):
    model = small(family)
    keys = {parameter: key for key, parameter in model.named_parameters()}
    matrices = {key for key in keys.values() if key.endswith(".0.weight")}
    assert {keys[p] for g in muon(model).param_groups if "momentum" in g for p in g["params"]} == matrices - {
        "fc.0.weight"
    }
    for optimizer in (muon(model), adamw(model)):
        decayed = {keys[p] for group in optimizer.param_groups if group["weight_decay"] for p in group["params"]}
        assert matrices - decayed == (set() if family == "qkformer" else {"position.branch.conv.0.weight"})


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("spikformer", {"heads": 5}, "heads=5 does not divide attention's 16 channels"),
        ("spikformer", {"heads": 0}, "heads=0"),
        ("spikformer", {"attention_scale": 0}, "attention_scale=0"),
        ("spikformer", {"image_size": (8,)}, "needs images"),
        ("qkformer", {"depth": 2}, "give 3 or more"),
        ("spike_driven_transformer", {"patch_size": 3}, "give 1, 2, 4, 8 or 16"),
        ("spike_driven_transformer", {"mlp_ratio": -1}, "mlp_ratio=-1"),
    ],
)
def test_bad_sizes_are_refused(family, options, reason):
    with pytest.raises(InputError, match=reason):
        small(family, **options)


def test_the_experiment_builds_the_functions_default(configs):
    main(["train", "experiment=spikformer", "model=qkformer", "model.width=0.05"])
    ours, default = build_model(configs[0], (3, 32, 32), 10), snn.models.qkformer(width=0.05)
    assert repr(ours) == repr(default)
    assert dict(ours.named_parameters()).keys() == dict(default.named_parameters()).keys()
    ours.load_state_dict(default.state_dict())
    images = torch.randn(4, 3, 8, 8)
    torch.testing.assert_close(step(ours, images), step(default, images), rtol=0, atol=0)


def test_a_run_goes_on_with_images_of_another_size(tmp_path):
    x, y = torch.randint(256, (6, 3, 5, 7), dtype=torch.uint8).numpy(), torch.arange(6).numpy() % 3
    options = {"num_classes": 3, "neuron": partial(snn.LIF, backend="reference")}
    config = {"trainer.epochs": 1, "data.val_fraction": 0, "timesteps": 3, "run_dir": tmp_path / "run"}
    run = snn.fit(config, model=small("spikformer", **options).float(), data=snn.data.from_arrays(x, y, x, y))
    loaded = snn.load(run.folder, model=small("spikformer", **options).float())
    assert run.model.input_shape == loaded.input_shape == (3, 5, 7)

    snn.save(small("spikformer", **options).float(), tmp_path / "for32.pt", preprocess=(0, 1))
    np.savez(tmp_path / "x.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    scores = tmp_path / "scores.json"
    main(["eval", str(tmp_path / "for32.pt"), "data=arrays", f"data.root={tmp_path / 'x.npz'}", "--json", str(scores)])
    assert json.loads(scores.read_text())["test_samples"] == 6


@one_family_quickly
def test_an_exported_attention_takes_any_batch(family):
    attention = small(family, timesteps=2).attention1.float().eval()
    attention.use_reference()
    x = 3 * torch.randn(2, 5, attention.branch.q.neuron.norm.channels, 2, 3)
    program = torch.export.export(attention, (x[:, :2].clone(),), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(program.module()(x), attention(x))
