"""Runs store these checksums, so a later version must give the same."""

import functools
import sys

import pytest
import torch

from snn.fingerprint import classes_checksum, code_checksum, object_checksum

NOTEBOOK = """
import snn, torch
SCALE, TABLE, HISTORY = 2, {"a": 1.5}, []

def shifted(by):
    return lambda x, factor=3, *, power=1: [SCALE * v * factor + by + TABLE["a"] for v in x] + HISTORY

class Mine(snn.StepNeuron):
    variables = 2
    helper = staticmethod(shifted(1))

    def __init__(self, gain=0.5, **options):
        super().__init__(**options)
        self.gain = gain

    @property
    def doubled(self):
        return self.gain in {1, 2}

    def step(self, x, state, threshold, leak):
        return self.fire(self.helper(x), threshold), x, state

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.neuron = Mine()

class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.margin, self.weight = 0.25, torch.nn.Parameter(torch.ones(2))
"""


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="each version of Python has its own bytecode")
def test_the_checksums_are_those_that_0_2_0_stored():
    exec(NOTEBOOK, names := {"__name__": "__main__"})
    assert code_checksum(names["Mine"]) == "6cebd4df20016902"
    assert code_checksum(functools.partial(names["Mine"], leak=torch.ones(2))) == "97711789a5565a44"
    assert code_checksum(names["shifted"](2)) == "9f405efffcfb5fe6"
    assert object_checksum(names["Loss"]()) == "79404a9bcce1be20"
    assert classes_checksum(names["Net"]()) == "c9c97aa1bb1e8a0b"
