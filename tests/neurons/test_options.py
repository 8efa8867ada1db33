"""A neuron's ``**options`` are spelt out in its signature, and it takes no others."""

import inspect

import pytest

import snn
from snn.neurons.declared import constructor_parameters


def test_the_options_have_the_defaults_and_types_of_lif():
    ours, lif = inspect.signature(snn.ALIF).parameters, inspect.signature(snn.LIF).parameters
    assert ours.keys() == {*lif, "adaptation", "adaptation_leak"}
    assert all((ours[name].default, ours[name].annotation) == (p.default, p.annotation) for name, p in lif.items())
    assert snn.ALIF(reset="hard", leak=0.5).leak == 0.5


@pytest.mark.parametrize(
    ("neuron", "arguments", "key"),
    [
        (snn.IF, (), "leak"),
        (snn.PLIF, (), "leak"),
        (snn.ILIF, (), "surrogate"),
        (snn.AdLIF, (4,), "reset"),
        (snn.SEAdLIF, (4,), "learn_leak"),
        (snn.BRF, (4,), "detach_reset"),
        (snn.Izhikevich, (), "leak"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(neuron, arguments, key):
    assert key not in constructor_parameters(neuron)
    with pytest.raises(TypeError, match=f"^{neuron.__name__}.* unexpected keyword argument '{key}'"):
        neuron(*arguments, **{key: inspect.signature(snn.LIF).parameters[key].default})


def test_a_users_plain_options_stand_for_those_of_the_parent():
    class Own(snn.PLIF):
        def __init__(self, gain=1, tau=3.0, **options):
            super().__init__(tau=tau, **options)

    found = constructor_parameters(Own)
    assert found.keys() == {"gain", *inspect.signature(snn.PLIF).parameters}
    assert (found["tau"].default, found["reset"].default) == (3.0, "hard")
