from functools import partial

import torch
from torch import nn

import snn
from snn.analysis import early_exit, measure_latency
from snn.errors import InputError
from snn.models import Network

# The scores are the inputs. Summed over the steps, the samples are right from steps 1, 2 and 3 on.
SCORES = torch.tensor([[[9.0, 0], [0, 1], [0, 1]], [[0, 0], [9, 0], [0, 1]], [[0, 0], [0, 0], [3, 0]]])
LABELS = torch.zeros(3, dtype=torch.long)


def mlp(**options):
    torch.manual_seed(0)
    neuron = partial(snn.LIF, threshold=0.5, backend="reference")
    return snn.models.mlp(1, 4, 3, timesteps=5, hidden=[16, 16], neuron=neuron, init_gain=2.0, **options).eval()


def count_rows(model):
    rows = []
    model.fc2[0].register_forward_hook(lambda layer, args, output: rows.append(len(output)))
    return rows


def test_accuracy_by_step_and_exits_worked_by_hand():
    latency = measure_latency(Network({"same": nn.Identity()}, (2,), 3), [(SCORES, LABELS)], confidences=[0.6, 0.9])
    assert latency.accuracy_by_step == [1 / 3, 2 / 3, 1]
    assert [(way.accuracy, way.mean_steps) for way in latency.exits] == [(1 / 3, 1), (1, 2)]
    assert all(way.time_saved == 1 - way.seconds / latency.seconds for way in latency.exits)
    assert "no BNTT" in latency.notes[0]


def test_a_sample_that_exits_gets_the_mean_of_its_steps_and_is_computed_no_further():
    model, images = mlp(), torch.randn(32, 1, 4, 4)
    means = model(images, per_step=True).cumsum(0) / torch.arange(1, 6).view(5, 1, 1)
    sure = means.softmax(2).amax(2) >= 0.8
    sure[-1] = True
    last = sure.int().argmax(0)
    assert len(last.unique()) >= 3

    rows = count_rows(model)
    logits, steps = early_exit(model, images, 0.8)
    assert torch.equal(steps, last + 1)
    torch.testing.assert_close(logits, means[last, range(32)])
    assert sum(rows) == steps.sum()


def test_the_exit_by_scales_waits_for_every_layer_and_skips_the_rest():
    model, batches = mlp(encoder=snn.PoissonEncoder()), [(torch.randn(64, 1, 4, 4), torch.arange(64) % 3)]
    model.neuron1.norm.weight.data[2:] = 0.05
    latency = measure_latency(model, batches, confidences=[])
    assert not latency.exits
    assert "under 0.1" in latency.notes[0]

    model.neuron2.norm.weight.data[3:] = -0.05
    rows = count_rows(model)
    latency = measure_latency(model, batches, confidences=[])
    (way,) = latency.exits
    assert (way.rule, way.mean_steps, way.accuracy) == ("scales", 3, latency.accuracy_by_step[2])
    assert rows[-2:] == [3 * 64, 5 * 64]


def test_every_rule_sees_the_same_encoder_noise():
    model, batches = mlp(encoder=snn.PoissonEncoder()), [(torch.randn(300, 1, 4, 4), torch.arange(300) % 3)]
    latency = measure_latency(model, batches, confidences=[0, 1])
    assert [way.accuracy for way in latency.exits] == [latency.accuracy_by_step[0], latency.accuracy_by_step[-1]]


def test_the_first_meeting_with_a_shape_is_never_timed(monkeypatch):
    """The clock moves by 1,000 at a new shape, as when cuDNN searches, and by 1 at a known one."""
    model, shapes, clock = mlp(encoder=snn.PoissonEncoder()), set(), [0]

    def search(layer, args):
        clock[0] += 1 if args[0].shape in shapes else 1000
        shapes.add(args[0].shape)

    model.fc2[0].register_forward_pre_hook(search)
    monkeypatch.setattr("snn.analysis.latency._now", lambda device: clock[0])
    batches = [(torch.randn(size, 1, 4, 4), torch.arange(size) % 3) for size in (32, 32, 32, 32, 19)]
    latency = measure_latency(model, batches, confidences=[0.6, 0.8])
    assert len(shapes) > 15
    assert latency.seconds == 5
    assert all(5 < way.seconds <= 25 for way in latency.exits)


def test_a_model_that_cannot_stream_gets_its_curve_and_the_reason():
    class Parallel(nn.Identity):
        def scan(self, x, state):
            raise InputError("Parallel needs all steps at once.")

    latency = measure_latency(Network({"parallel": Parallel()}, (2,), 3), [(SCORES, LABELS)])
    assert (latency.accuracy_by_step[-1], latency.exits) == (1, [])
    assert "Parallel needs all steps" in str(latency)
    assert len(latency.figure().axes) == 1
