"""``on_step``."""

import pytest
import torch
from torch import nn

import snn
from tests.api.conftest import SMALL


def run(arrays, run_dir, on_step, **keys):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 3))
    config = SMALL | {"data.batch_size": 4, "scheduler": "constant", "run_dir": run_dir} | keys
    return snn.fit(config, model=net, data=arrays, on_step=on_step and (lambda values: on_step(net, values)))


def test_it_gets_each_update_and_changes_nothing(arrays):
    def look(net, values):
        seen.append(values)
        assert values["gradient_norm"] == pytest.approx(nn.utils.get_total_norm([p.grad for p in net.parameters()]))
        net.eval()(torch.randn(1, 6))
        return 1  # Only True stops.

    seen, keys = [], {"trainer.accumulate": 2, "trainer.log_every": 3}
    watched, plain = run(arrays, "watched", look, **keys), run(arrays, "plain", None, **keys)
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert [(values["step"], values["epoch"]) for values in seen] == [(n + 1, n // 4 + 1) for n in range(8)]
    assert sum(values["loss"] for values in seen[4:]) / 4 == pytest.approx(plain.history[1]["train_loss"])
    assert not watched.results["stopped_early"]


@pytest.mark.parametrize(("last", "epochs"), [(3, 1), (11, 2)])
def test_true_ends_the_run_with_the_weights_of_that_update(arrays, last, epochs):
    def stop(net, values):
        seen.append(net[0].weight.detach().clone())
        return values["step"] == last

    seen = []
    stopped = run(arrays, "run", stop, **{"data.val_fraction": 0})
    assert (len(seen), len(stopped.history), stopped.results["stopped_early"]) == (last, epochs, True)
    assert torch.equal(snn.load("run").body[0].weight, seen[-1])
    longer = run(arrays, "run", None, **{"data.val_fraction": 0, "trainer.epochs": 3})
    assert [row["epoch"] for row in longer.history] == [1, 2, 3]
