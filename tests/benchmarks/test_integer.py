import snn
from benchmarks import integer, vgg
from benchmarks.results import Race, Row
from snn import hardware


def test_each_contender_has_its_own_neuron_and_steps_and_the_ratio_is_lifs_time_over_the_others():
    contenders = integer.CASE.contenders
    models = [vgg.shipped(one.name, integer.CASE) for one in contenders]
    assert [(type(model.neuron1), model.timesteps) for model in models] == [(snn.LIF, 4), (snn.ILIF, 1)]
    rows = [Row(one.name, one.group, turns=[time] * 2) for one, time in zip(contenders, (0.6, 0.2), strict=True)]
    text = integer.markdown(Race(integer.CASE, rows, hardware.environment(hardware.choose_device("cpu"), 1), 0))
    assert "| ILIF, T=1 | 3.00 (3.00 to 3.00) | 200 |" in text
