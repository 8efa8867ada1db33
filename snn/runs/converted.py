"""The run folder of a converted network: its config, and which files in it are its own."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snn.analysis.result import result_files
from snn.config.options import TARGET
from snn.config.schema import with_defaults
from snn.conversion.procedure import SAMPLES
from snn.errors import InputError
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.neurons.converted import SURROGATE
from snn.outputs import RECORD, RUN, check_outputs
from snn.runs.checkpoint import BEST, LAST, read_checkpoint
from snn.runs.folder import CONFIG, RESULTS

CONVERSION = "conversion"
"""The key by which a converted run's checkpoint and results are known, and the name of its figure."""

_CURE = "Name another folder with --output"


def converted_values(values: Mapping[str, Any], model: Network, calibrate_bias: bool, samples: int) -> dict[str, Any]:
    """The config of ``model``, from that of the network which it was converted from."""
    neuron, norm = values["neuron"], values["norm"]
    parts = [neuron.get(TARGET) or neuron["name"], norm.get(TARGET) or norm["name"]]
    parts[0] += str(neuron.get("levels", ""))
    parts += ["no_bias_calibration"] * (not calibrate_bias) + [f"{samples}_samples"] * (samples != SAMPLES)
    per_channel = any(layer.threshold.dim() for layer in neuron_layers(model).values())  # type: ignore[operator]
    own = {
        "neuron": {"name": "converted", "source": "+".join(parts), "per_channel": per_channel},
        "norm": {"name": "none"},
        "surrogate": {"name": "triangle", "scale": SURROGATE.scale},
        "timesteps": model.timesteps,
    }
    return with_defaults({**values, **own})


def check_folder(folder: Path) -> None:
    """Refuse a folder unless it is new, empty, or an earlier conversion's."""
    earlier = False
    with suppress(InputError):
        earlier = (folder / BEST).is_file() and CONVERSION in read_checkpoint(folder / BEST)
    if (
        folder.is_dir()
        and any(path.name != RECORD for path in folder.iterdir())
        and (not earlier or (folder / LAST).exists())
    ):
        raise InputError(f"{folder} holds files that snn convert did not write. {_CURE}.")
    outputs = [(folder / name, RUN) for name in (BEST, CONFIG, RESULTS)]
    check_outputs([*outputs, *result_files(folder / CONVERSION)], _CURE, through=False)
