import torch
from torch.utils._pytree import tree_leaves

import snn
from snn.train.monitor import Readings, first_not_finite, watch


def test_readings_on_the_cpu_hold_no_tensor_which_would_keep_malloc_from_reusing_memory():
    model = snn.Sequential(snn.LIF(threshold=1.0), snn.ILIF(1.0, leak=0.0))
    x = torch.tensor([5.0, 0.0]).expand(3, 1, 2)
    with torch.no_grad(), watch(model, Readings()) as readings:
        model(x)
        readings.expect(x, torch.tensor([2]))
        model(x)
    assert not any(map(torch.is_tensor, tree_leaves([readings.peaks, readings.counts])))
    assert readings.spike_counts() == [{"0": 5, "1": 5}, {"0": 10, "1": 10}, {"0": 5, "1": 5}]
    assert first_not_finite(readings.peaks) is None
