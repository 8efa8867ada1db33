import pytest
import torch

import snn
from snn.data import Batches
from snn.data.dataset import Preprocess, Split
from snn.train.loop import calibrate


@pytest.mark.parametrize("norm", [snn.BNTT, snn.TdBN, snn.TAB])
@pytest.mark.parametrize("sequence", [False, True])
def test_each_norm_gets_the_mean_that_it_meets_in_eval_mode(norm, sequence):
    torch.manual_seed(0)
    model = snn.models.mlp(1, 4, timesteps=2, hidden=[8, 8], norm=norm, dropout=0.5)
    inputs = torch.randn(2000, *[2] * sequence, 1, 4, 4) + 3
    split = Split(inputs, torch.zeros(2000, dtype=torch.long), sequence)
    calibrate(model, Batches(split, Preprocess.unchanged((1, 4, 4)), batch_size=500, device="cpu"), 4, "fp32")
    assert not any(module.training for module in model.modules())
    assert model.neuron2.norm.momentum == 0.1
    met = []
    model.fc2.register_forward_hook(lambda *call: met.append(call[2]))
    model(inputs.transpose(0, 1) if sequence else inputs)
    last = model.neuron2.norm.running_mean.view(-1, 8)[-1]
    expected = met[0][-1].mean(0) if norm is snn.BNTT else met[0].mean((0, 1))
    torch.testing.assert_close(last, expected, rtol=0, atol=2e-3)


def test_it_changes_the_statistics_and_not_the_training(train, trained, folder):
    trained("encoder=poisson", run_dir="plain")
    train("encoder=poisson", "trainer.calibration_batches=3")
    plain, calibrated = folder("plain").weights(), folder("run").weights()
    changed = {key for key in plain if not torch.equal(plain[key], calibrated[key])}
    assert changed == {key for key in plain if "running" in key}
