import copy

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.flop_counter import FlopCounterMode

import snn
from snn import hardware
from snn.optim import muon, optimizers, schedules


@pytest.mark.parametrize("make", [optimizers.adamw, optimizers.muon, optimizers.sgd])
@pytest.mark.parametrize("scales", [False, True])
def test_only_synapses_decay_and_thresholds_have_their_own_rate(make, scales):
    model = snn.models.mlp(1, 4, hidden=[5], neuron=lambda norm: snn.LIF(norm=norm, learn_leak=True, channels=5))
    optimizer = make(model, lr=0.1, threshold_lr=0.003, weight_decay=0.5, decay_norm_scales=scales)
    settings = {
        id(p): (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    assert {key: settings[id(parameter)] for key, parameter in model.named_parameters()} == {
        "fc1.0.weight": (0.1, 0.5),
        "neuron1.threshold": (0.003, 0),
        "neuron1.leak": (0.1, 0),
        "neuron1.norm.weight": (0.1, 0.5 if scales else 0),
        "fc2.0.weight": (0.1, 0.5),
    }


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schedules.OneCycle(0.3), lambda o: lr_scheduler.OneCycleLR(o, 1.0, total_steps=70, cycle_momentum=False)),
        (schedules.Cosine(), lambda o: lr_scheduler.CosineAnnealingLR(o, 70)),
        (schedules.Step(), lambda o: lr_scheduler.MultiStepLR(o, [35, 49, 63])),
        (schedules.Step((2, 8), 0.5), lambda o: lr_scheduler.MultiStepLR(o, [14, 56], 0.5)),
    ],
)
def test_schedules_equal_pytorchs(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = theirs(optimizer)
    for step in range(70):
        assert ours(step, 7, 10) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        scheduler.step()


def test_cosine_warms_up_in_a_line():
    assert [schedules.Cosine(0.5)(step, 8, 1) for step in range(7)] == pytest.approx(
        [0.25, 0.5, 0.75, 1, 1, 0.853553, 0.5]
    )


def test_linear_rises_and_falls_in_a_line():
    assert [schedules.Linear(0.25)(step, 4, 2) for step in range(8)] == pytest.approx(
        [1 / 2, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]
    )


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
@pytest.mark.parametrize("warmup", [0, 0.3, 1])
def test_the_shortest_runs_have_a_rate(steps, warmup):
    for schedule in (schedules.OneCycle(warmup), schedules.Cosine(warmup), schedules.Linear(warmup)):
        assert all(0 < schedule(step, steps, 1) <= 1 for step in range(steps))


@pytest.mark.parametrize(("fast", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_takes_bf16_only_where_it_is_fast(monkeypatch, fast, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0) if fast else (7, 5))
    for device in ("cpu", "cuda"):
        assert hardware.choose_precision("auto", torch.device(device)) == expected


def small_vgg():
    torch.manual_seed(0)
    return snn.models.vgg9_bntt(1, 8, timesteps=2, width=0.1)


def set_gradients(scale, *models):
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        grad = scale * torch.randn(parameters[0].numel())
        for parameter in parameters:
            parameter.grad = grad.view(parameter.shape).clone()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.08), ("bf16", 0.12), ("fp16", 0.08)])
def test_muon_equals_pytorchs_on_the_filters_and_adamw_elsewhere(precision, tolerance):
    """PyTorch's iterates in bfloat16, which sets the tolerance."""
    ours, theirs, start = small_vgg(), small_vgg(), small_vgg()
    filters = [p for p in theirs.parameters() if p.dim() == 4]
    optimizer = optimizers.muon(ours, 0.01, weight_decay=2, conv_lr_factor=3, precision=precision)
    adamw = optimizers.adamw(theirs, 0.01, weight_decay=2)
    for parameter in filters:
        parameter.data = parameter.data.flatten(1)
    muon = torch.optim.Muon(filters, 0.03, weight_decay=2, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    adamw.param_groups[0]["params"] = [p for p in adamw.param_groups[0]["params"] if p not in set(filters)]
    for _ in range(4):
        set_gradients(1, ours, theirs)
        for each in (optimizer, adamw, muon):
            each.step()
    for found, expected, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert found.grad is not None
        error = (found - expected.view(found.shape)).norm() / (found - first).norm()
        assert error <= (tolerance if found.dim() == 4 else 0)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_muons_step_has_the_same_size_in_every_direction_for_any_gradient(scale):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(4, 6, 3, bias=False)
    layer.weight.data.zero_()
    layer.weight.grad = scale * torch.randn(6, 4, 3, 3) * torch.logspace(0, -1, 6).view(6, 1, 1, 1)
    optimizers.muon(layer, lr=1 / 6).step()  # 5 · lr · 0.2 · sqrt(36) = 1
    sizes = torch.linalg.svdvals(layer.weight.flatten(1)).tolist()
    assert sizes == (pytest.approx([0.95] * 6, abs=0.3) if scale else [0] * 6)


@pytest.mark.gpu
@pytest.mark.parametrize("waste", [0, 1e9], ids=["several batches", "one batch"])
def test_muons_batches_on_a_card_equal_its_single_matrices(waste, monkeypatch):
    """Wide and tall matrices; gradients that are tiny, huge and gone; and a step that overflows."""
    monkeypatch.setattr(muon, "_WASTE", waste)
    monkeypatch.setattr(muon, "plan_batches", muon.plan_batches.__wrapped__)
    shapes = [(1, 16, 3), (16, 6, 3), (6, 9, 1), (9, 4, 3), (9, 4, 3)]
    models = [torch.nn.Sequential(*(torch.nn.Conv2d(*shape) for shape in shapes))]
    models.append(copy.deepcopy(models[0]).cuda())
    steppers = [optimizers.muon(model, 0.01, weight_decay=2) for model in models]
    for step, scales in enumerate([(1, 1, 1e-30, 1e30, 1), (1, 1, 1, 1, 1), (1, 0, 1e-30, 1e30, 1)]):
        for model, optimizer in zip(models, steppers, strict=True):
            generator = torch.Generator().manual_seed(step)
            for layer, scale in zip(model, scales, strict=True):
                # The bias is left to PyTorch's AdamW, where the square of a huge gradient overflows.
                for parameter, size in ((layer.weight, scale), (layer.bias, 1)):
                    parameter.grad = (size * torch.randn(parameter.shape, generator=generator)).to(parameter)
            optimizer.found_inf = parameter.new_tensor(step == 1)
            optimizer.step()
        torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-5, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "low", "high"), [("fp16", 1e-4, 1e-2), ("bf16", 1e-2, 1e-1)])
def test_muon_multiplies_in_the_runs_precision_on_a_card(precision, low, high):
    """The error against float32 tells the type."""
    grad, steps = 1e-20 * torch.randn(24, 32, 3, 3), []
    for each in ("fp32", precision):
        layer = torch.nn.Conv2d(32, 24, 3, bias=False).cuda()
        layer.weight.data.zero_()
        layer.weight.grad = grad.cuda()
        optimizers.muon(layer, precision=each).step()
        steps.append(layer.weight.detach())
    assert low < (steps[1] - steps[0]).norm() / steps[0].norm() < high


@pytest.mark.parametrize(("family", "batches"), [(snn.models.vgg9_bntt, 2), (snn.models.sew_resnet18, 5)])
def test_muons_batches_are_few_and_mostly_no_padding(family, batches):
    with torch.device("meta"):
        filters = [p.detach() for p in family().parameters() if p.dim() == 4]
    with FlopCounterMode(display=False) as alone:
        for weight in filters:
            muon.orthogonalize(weight.flatten(1), torch.float32)
    with FlopCounterMode(display=False) as together:
        muon.orthogonalize_together(filters, [weight.norm() for weight in filters], 1, torch.float32)
    assert together.get_total_flops() <= 1.3 * alone.get_total_flops()
    assert len(muon.plan_batches(tuple(weight.shape for weight in filters))) <= batches


def test_muon_leaves_a_layer_alone_once_its_gradient_is_gone():
    layer = torch.nn.Conv2d(4, 6, 3, bias=False)
    optimizer = optimizers.muon(layer, weight_decay=0)
    layer.weight.grad = torch.ones_like(layer.weight)
    optimizer.step()
    before = layer.weight.clone()
    layer.weight.grad.zero_()
    optimizer.step()
    assert torch.equal(layer.weight, before)


def test_muon_skips_a_step_that_overflowed():
    model, scaler = small_vgg(), torch.amp.GradScaler("cpu")
    optimizer = optimizers.muon(model)
    scaler.scale(model(torch.randn(4, 1, 8, 8)).sum()).backward()
    model.conv2[0].weight.grad[0, 0] = torch.inf
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    torch.testing.assert_close(list(model.parameters()), list(small_vgg().parameters()), rtol=0, atol=0)
    assert not optimizer.state[model.conv2[0].weight]["momentum_buffer"].any()
