"""Synchronising and recalibrating norms, with PyTorch's tools and with ours."""

import copy
import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import snn
from snn.errors import InputError


@pytest.mark.parametrize(("kind", "axes"), [(snn.BNTT, 1), (snn.TdBN, (0, 1))])
def test_update_bn_averages_the_batches(kind, axes):
    lif, batches = snn.LIF(norm=kind(3, 2)), [torch.randn(2, 5, 3) + shift for shift in range(3)]
    for _ in range(2):
        lif(torch.randn(2, 5, 3) * 9)
        update_bn(batches, lif)
        torch.testing.assert_close(lif.norm.running_mean, sum(batch.mean(axes) for batch in batches) / 3)
        torch.testing.assert_close(lif.norm.running_var, sum(batch.var(axes) for batch in batches) / 3)
    assert lif.norm.momentum == 0.1


def test_convert_sync_batchnorm_is_refused_with_the_cure():
    lif = snn.LIF(norm=snn.BNTT(3, 2))
    with pytest.raises(InputError, match=r"^BNTT takes sequences.*snn\.synchronize_norms"):
        nn.SyncBatchNorm.convert_sync_batchnorm(lif)
    assert type(lif.norm) is snn.BNTT
    assert not any(hasattr(lif.norm, name) for name in ("num_features", "reset_parameters", "num_batches_tracked"))


def test_recalibration_gives_each_norm_what_it_meets_and_keeps_the_modes():
    net = snn.Sequential(snn.Dropout(), snn.LIF(norm=snn.BNTT(3, 2)), snn.OverTime(nn.BatchNorm1d(3)))
    batches, average = [torch.randn(2, size, 3) + size for size in (4, 7)], AveragedModel(net)
    average.module[2].eval()
    snn.recalibrate_norms(average, ((batch, None) for batch in batches))
    net, x = average.module, torch.cat(batches, 1)
    assert [layer.training for layer in net] == [True, True, False]
    assert net[1].norm.momentum == net[2][0].momentum == 0.1
    torch.testing.assert_close(net[1].norm.running_var, x.var(1))
    torch.testing.assert_close(net[2][0].running_mean, net[1](x).mean((0, 1)))


@pytest.mark.parametrize(
    ("batches", "reason"),
    [
        ([], "batches is empty"),
        (torch.ones(2, 2, 4, 3), "batches is one tensor"),
        ([torch.ones(2, 4, 3), torch.ones(1, 4, 3)], "batches cannot be joined"),
        ([torch.ones(3, 4, 3)], "has values for 2 steps"),
    ],
)
def test_a_recalibration_that_fails_changes_nothing(batches, reason):
    net = nn.Sequential(snn.TdBN(3), snn.BNTT(3, 2))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(InputError, match=reason):
        snn.recalibrate_norms(net, batches)
    torch.testing.assert_close(net.state_dict(), before)
    assert (net.training, net[0].momentum) == (True, 0.1)


def test_a_forward_of_the_users_own_needs_the_batch_axis():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = snn.BNTT(3, 2)

        def forward(self, x):
            return self.norm(x.transpose(0, 1))

    model, batches = Own(), [torch.randn(4, 2, 3), torch.randn(4, 2, 3)]
    with pytest.raises(InputError, match=r"^batch_axis is needed"):
        snn.recalibrate_norms(model, batches)
    snn.recalibrate_norms(model, batches, batch_axis=0)
    torch.testing.assert_close(model.norm.running_mean, torch.cat(batches).mean(0))


def test_synchronising_needs_processes():
    with pytest.raises(InputError, match="init_process_group"):
        snn.synchronize_norms(snn.BNTT(3, 2))


@pytest.fixture
def groups(monkeypatch):
    """A real Gloo group of two on the loopback device, with a thread in place of each process."""
    store, timeout = dist.HashStore(), datetime.timedelta(seconds=60)

    def join(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timeout
        return dist.ProcessGroupGloo(store, rank, 2, options)

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda group: group.size())
    monkeypatch.setattr(dist, "get_rank", lambda group: group.rank())
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: group.allreduce([tensor]).wait())
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(join, range(2)))


@pytest.mark.parametrize("kind", [snn.BNTT, snn.TdBN, snn.TAB, lambda *_: snn.OverTime(nn.BatchNorm1d(3))])
def test_synchronised_batches_of_unequal_size_equal_the_whole(groups, kind):
    x, weights = torch.randn(2, 2, 7, 3, dtype=torch.float64)

    def step(samples, group=None):
        norm, own = kind(3, 2).double(), x[:, samples].requires_grad_()
        y = (norm if group is None else snn.synchronize_norms(norm, group))(own)
        return y, *torch.autograd.grad((y * weights[:, samples]).sum(), own), [*norm.buffers()][:2]

    with ThreadPoolExecutor(2) as threads:
        ys, grads, variances = zip(*threads.map(step, (slice(0, 1), slice(1, 7)), groups), strict=True)
    for variance in variances:
        torch.testing.assert_close((torch.cat(ys, 1), torch.cat(grads, 1), variance), step(slice(None)))


def test_synchronising_refuses_a_norm_with_code_of_its_own(groups):
    class Own(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(InputError, match=r"^model\.0, a Own, has a forward of its own"):
        snn.synchronize_norms(snn.OverTime(Own(3)), groups[0])
