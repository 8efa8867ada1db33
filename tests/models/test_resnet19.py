import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn


@pytest.mark.parametrize(("stem", "count"), [(128, 12_697_994), (64, 12_630_858)])
def test_its_parameters(stem, count):
    with torch.device("meta"):
        model = snn.models.resnet19(stem_channels=stem)
    assert sum(p.numel() for key, p in model.named_parameters() if not key.endswith("threshold")) == count


def test_it_follows_its_equations():
    torch.manual_seed(0)
    model, images = snn.models.resnet19(timesteps=2, width=1 / 32).double(), torch.randn(4, 3, 9, 6).double()
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))

    def conv(x, stride=1):
        weight = next(convolutions).weight
        y = F.conv2d(x.flatten(0, 1), weight, None, stride, weight.shape[2] // 2)
        return F.batch_norm(y, None, None, training=True).unflatten(0, (2, -1))

    def fire(x):
        first = (x[0] > 1).double()
        return torch.stack([first, (0.25 * x[0] * (1 - first) + x[1] > 1).double()])

    x = fire(conv(images.expand(2, *images.shape)))
    for stride in (1, 1, 1, 2, 1, 1, 2, 1):
        x = fire(conv(fire(conv(x, stride))) + (x if stride == 1 else conv(x, stride)))
    hidden = fire(model.fc1[0](x.mean((3, 4))))
    assert hidden.any()
    torch.testing.assert_close(model(images, per_step=True), model.fc2[0](hidden))


def test_its_hidden_neurons_start_where_they_can_learn():
    torch.manual_seed(0)
    model = snn.models.resnet19(width=1 / 16, neuron=snn.LIF)
    model.use_reference()
    with snn.record(model) as trace:
        model(torch.randn(8, 3, 16, 16))
    rates = trace.spikes["neuron9"].mean((0, 1))
    assert 0 < rates.min() <= rates.max() < 0.75


@pytest.mark.parametrize("name", ["resnet19", "ms_resnet18", "delay_mlp"])
def test_a_papers_neuron_takes_no_weights_of_a_plain_lif_whose_keys_are_the_same(name):
    def build(**parts):
        return getattr(snn.models, name)(1, 8, 2, width=0.02, **parts)

    plain, model = build(neuron=snn.LIF).state_dict(), build()
    assert plain.keys() == model.state_dict().keys()
    with pytest.raises(snn.errors.InputError, match=r"neuron=snn\.LIF"):
        model.load_state_dict(plain)
    model.load_state_dict(build().state_dict())
    build(neuron=snn.LIF).load_state_dict(plain)
