"""A run that starts from weights which have learnt already, in a checkpoint or in the user's module."""

import itertools
import logging
from dataclasses import replace

import torch

from snn.config.build import build_task, evaluation_size
from snn.config.matching import normalisation, spec_of
from snn.config.modules import probe
from snn.config.schema import Config
from snn.data.batches import Batches, unpack
from snn.data.dataset import Dataset, Preprocess, Split, evenly_spaced
from snn.errors import InputError
from snn.layers.introspection import evaluating
from snn.models import Network
from snn.models.spec import Spec, Targets
from snn.neurons.lif import ConvertedIF
from snn.runs.checkpoint import Checkpoint
from snn.seeds import fork_rng
from snn.train.evaluation import Scoring, seed_noise

_log = logging.getLogger(__name__)

_SAMPLES = 128
_LEARNT = 0.2  # the share of a constant prediction's loss that random weights seldom save


def starting_spec(config: Config, source: Checkpoint | None) -> Spec | None:
    """What is known of the weights that a new run begins with, as far as it still holds."""
    if source is not None:
        first = [key for key, tensor in source.state_dict.items() if getattr(tensor, "ndim", 0) > 1][:1]
        anew = any(f".{pattern}." in f".{key}." for pattern in config.init_skip for key in first)
        return source.spec.replace(preprocess=None) if anew else source.spec
    if (module := config.request.module) is None or (spec := spec_of(module)) is None:
        return None
    if not isinstance(spec.preprocess, Preprocess):  # The user may have set any function.
        spec = spec.replace(preprocess=None)
    if not spec.classes:
        return spec
    try:
        outputs = probe(module, [config.timesteps, 2, *spec.input_shape]).shape[-1 - len(spec.targets.size)]
    except (InputError, IndexError):  # Its layers have been changed for other inputs.
        return None
    kept = outputs in (len(spec.classes), *spec.targets.shape[-1:])
    return spec if kept else spec.replace(classes=None, targets=Targets())


def find_scales(
    model: Network, config: Config, dataset: Dataset, train: Split, old: Spec | None
) -> tuple[Preprocess, Targets]:
    """The ``model``'s, with the inputs or a regression's targets left unscaled if its weights were trained so.

    Weights from the user's own loop come with no record of that. So they are tried on some training samples.
    """
    spec, own = model.spec, dataset.preprocess
    inputs: list[Preprocess] = [own]
    if old is None or normalisation(dataset, old) is None:
        raw = replace(own, mean=(0.0,) * len(own.mean), std=(1.0,) * len(own.std))
        converted = any(isinstance(layer, ConvertedIF) for layer in model.modules())
        inputs = [raw, own] if converted and not own.pixels else [own, raw]
    units = [spec.targets]
    if (count := len(spec.targets.mean)) and not (old and old.targets.mean):
        units.append(replace(spec.targets, mean=(0.0,) * count, std=(1.0,) * count))
    pairs = dict.fromkeys(itertools.product(inputs, units))
    usual, *others = (spec.replace(preprocess=preprocess, targets=targets) for preprocess, targets in pairs)
    chosen = usual
    if others and not config.task.is_own:
        samples = train.select(evenly_spaced(len(train), _SAMPLES))
        skill, best = max(((_skill(model, other, config, samples), other) for other in others), key=lambda x: x[0])
        if skill > _LEARNT and skill > _skill(model, usual, config, samples):
            chosen = best
    kept = ["inputs"] * (chosen.preprocess != own) + ["targets"] * (chosen.targets != spec.targets)
    if kept:
        _log.info("The weights were trained on %s as they are, so those are not standardised.", " and ".join(kept))
    return chosen.preprocess, chosen.targets


def _skill(model: Network, spec: Spec, config: Config, samples: Split) -> float:
    """The share of a constant prediction's loss that the model saves under ``spec``: in a regression, R²."""
    model.spec, device = spec, next(model.parameters(), torch.empty(0)).device
    scoring = Scoring(task := build_task(config, model), ())
    batches = Batches(samples, spec.preprocess, batch_size=evaluation_size(config), device=device)
    with evaluating(model), fork_rng(device):
        seed_noise(device, 0, "scales")
        for _, *batch in batches.evaluate():
            inputs, labels, lengths = unpack(tuple(batch))
            scoring.add(task.predict(model, inputs, lengths), task.targets(labels), len(labels))
    means = scoring.result().means
    if spec.targets.mean:
        return means.get("r2", 0)
    if (labels := samples.labels).is_floating_point():  # Each is a choice between two classes.
        counts = torch.stack([(labels == value).flatten(0, -2).sum(0) for value in (0, 1)])
    else:
        counts = labels[labels >= 0].bincount()
    entropy = torch.special.entr(counts / counts.sum(0)).sum(0).mean().item()
    return 1 - means["loss"] / entropy if entropy > 0 else 0
