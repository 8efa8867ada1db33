"""The typed config: what the keys are, their ranges, and which of them decide a run's result."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from snn.config.options import TARGET, Objects, Part, as_node, check_options, convert, plain, read_part
from snn.config.parts import CONFIGURABLE, DEFAULT_OPTIONS, NEURON_ARGUMENTS, NEWER_KEYS, SHARED_KEYS, SUPPLIED
from snn.config.signatures import parameters
from snn.config.target_defaults import spell_out
from snn.data import FOUND_BY_PATH
from snn.data.splits import DataSettings
from snn.errors import InputError, check_count, check_positive, check_range
from snn.ops.backend import Backend
from snn.registry import PARTS

Precision = Literal["auto", "fp32", "bf16", "fp16"]
CellNames = Literal["long", "short"]

_NEUTRAL_KEYS = {
    *("run_dir", "sweep_dir", "cell_names", "device", "devices", "recompute"),
    *("trainer.log_every", "trainer.checkpoint_minutes", "trainer.measure_memory"),
}


@dataclass(frozen=True)
class TrainerSettings:
    epochs: int
    accumulate: int = 1
    clip_grad_norm: float | None = None
    ema_decay: float | None = None
    calibration_batches: int = 0
    train_only: tuple[str, ...] = ()
    sync_norm: bool = False
    log_every: int = 20
    checkpoint_minutes: float = 5
    measure_memory: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "accumulate", "log_every"):
            check_count(name, getattr(self, name))
        for name in ("calibration_batches", "checkpoint_minutes"):
            check_range(name, getattr(self, name), 0)
        if self.clip_grad_norm is not None:
            check_positive("clip_grad_norm", self.clip_grad_norm)
        if self.ema_decay is not None:
            check_range("ema_decay", self.ema_decay, 0, 1)


@dataclass(frozen=True)
class DistillSettings:
    weight: float = 1.0
    temperature: float = 3.0
    per_step: bool = False

    def __post_init__(self) -> None:
        check_range("weight", self.weight, 0)
        check_positive("temperature", self.temperature)


_SETTINGS = {"trainer": TrainerSettings, "distill": DistillSettings}
"""The nodes that have keys, and no options."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """A checked config. ``values`` is the same as plain data: what ``config.yaml`` and checkpoints hold."""

    values: dict[str, Any]
    model: Part
    neuron: Part
    surrogate: Part
    norm: Part
    encoder: Part
    loss: Part
    optimizer: Part
    scheduler: Part
    task: Part
    rule: Part
    dataset: Part
    data: DataSettings
    trainer: TrainerSettings
    distill: DistillSettings
    timesteps: int
    seed: int = 0
    device: str = "auto"
    devices: tuple[int, ...] = ()
    precision: Precision = "auto"
    backend: Backend = "auto"
    recompute: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    deterministic: bool = False
    run_dir: str | None = None
    sweep_dir: str | None = None
    cell_names: CellNames = "long"
    init_from: str | None = None
    init_skip: tuple[str, ...] = ()
    finetune: str | None = None
    teacher: str | None = None
    image_shape: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        check_count("timesteps", self.timesteps)
        for size in self.image_shape or ():
            check_count("image_shape", size)
        check_range("loss.rate_penalty", self.loss.shared["rate_penalty"], 0)
        for factor in self.surrogate.shared["sharpness"] or ():
            check_positive("surrogate.sharpness", factor)
        needs = {f"neuron.{key}": (self.neuron.shared[key], names) for key, names in NEURON_ARGUMENTS.items()} | {
            "neuron.threshold": (self.neuron.shared.get("threshold") is not None, ("threshold",)),
            "surrogate.sharpness": (self.surrogate.shared["sharpness"], ("surrogate",)),
            # Integer spikes pass a gradient without a surrogate.
            "loss.rate_penalty": (self.loss.shared["rate_penalty"], ("surrogate", "max_spikes")),
        }
        for key, (given, arguments) in needs.items():
            if given and not any(map(self.neuron.takes, arguments)):
                raise InputError(f"{key} does not go with neuron={self.neuron.name}, which takes no {arguments[0]}.")
        if self.cuda_graphs and self.trainer.measure_memory:
            raise InputError("trainer.measure_memory cannot see inside a graph's replay. Leave out cuda_graphs=true.")
        if self.compile and self.recompute:
            raise InputError("compile=true does not go with recompute=true: the compiler plans memory. Choose one.")
        if self.compile and self.surrogate.shared["sharpness"]:
            raise InputError("compile=true does not go with surrogate.sharpness: each epoch would compile anew.")
        if self.teacher is not None and self.task.is_own:
            raise InputError(f"teacher does not go with task={self.task.name}: only it knows what its outputs mean.")
        if self.teacher and self.task.name == "regression" and self.distill.temperature != DistillSettings.temperature:
            raise InputError("distill.temperature softens logits, and task=regression has none. Leave it out.")

    @property
    def own_parts(self) -> list[Part]:
        """Those that ``_target_`` names."""
        return [part for part in vars(self).values() if isinstance(part, Part) and part.is_own]

    @property
    def objects(self) -> Objects:
        """What they stand for, by which ``values`` can be parsed again."""
        return {part.group: part.function for part in self.own_parts}

    @property
    def has_own_data(self) -> bool:
        """Whether ``data.root`` says which data it is."""
        return "data.root" not in neutral_keys(self.values)

    @property
    def open_ended(self) -> bool:
        """Whether more epochs leave the earlier ones as they were, so that a run can be extended."""
        model = self.model.options
        narrows = model.get("max_delay") and model.get("learn_delays") and 0 < model.get("anneal_epochs", 0) < 1
        anneals = narrows or self.surrogate.shared["sharpness"]
        return getattr(self.scheduler.build(), "open_ended", False) and not anneals


def part_defaults(group: str, name: str) -> dict[str, Any]:
    """The keys of a built-in option, with their defaults."""
    return plain(_defaults(PARTS[group][name], SUPPLIED.get(group, ())))


def shared_defaults() -> dict[str, Any]:
    """The keys that go with any options, with their defaults."""
    nodes = {group: {key: default for key, (_, default) in keys.items()} for group, keys in SHARED_KEYS.items()}
    settings = {group: _defaults(schema) for group, schema in {"data": DataSettings, **_SETTINGS}.items()}
    return plain(_defaults(Config) | settings | nodes)


def with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """``values`` with every default spelt out, so that a key which a later release adds makes no difference.

    Nothing is checked or imported, and so a part of the user's own gets only its group's shared keys.
    """
    shared = shared_defaults()
    completed = {key: default for key, default in shared.items() if not isinstance(default, dict)} | dict(values)
    for group, option in DEFAULT_OPTIONS.items():
        completed.setdefault(group, {"name": option})
    completed.setdefault("distill", {})
    for group in (*PARTS, *_SETTINGS):
        if isinstance(node := completed.get(group), Mapping):
            built_in = node.get(TARGET) is None and (name := str(node.get("name"))) in PARTS.get(group, ())
            defaults = (part_defaults(group, name) if built_in else {}) | shared.get(group, {})
            unused = () if built_in else NEWER_KEYS.get(group, ())
            given = {key: value for key, value in node.items() if value is not None or key not in unused}
            completed[group] = given | {key: value for key, value in defaults.items() if key not in node}
    return completed


def parse_config(values: Mapping[str, Any], *, trust: bool, objects: Objects | None = None) -> Config:
    """Check every key and type. Only with ``trust`` may the config import code through ``_target_``."""
    values, groups, objects = with_defaults(values), [*PARTS, *_SETTINGS], objects or {}
    top = {key: value for key, value in values.items() if key not in groups}
    top = check_options("", Config, top, supplied=["dataset", "values"], siblings=groups)
    nodes = {group: dict(as_node(group, values.get(group))) for group in groups}

    parts: dict[str, Any] = {
        group: read_group(group, nodes[group], trust, objects.get(group)) for group in PARTS if group != "data"
    }
    # The keys under data that all datasets share are the trainer's; any others go to the dataset's reader.
    shared = {field.name for field in dataclasses.fields(DataSettings)}
    own = {key: value for key, value in nodes["data"].items() if key not in shared}
    dataset = read_part(
        "data", own, PARTS["data"], trust=trust, supplied=SUPPLIED["data"], siblings=shared, given=objects.get("data")
    )
    dataset = spell_out(dataset, [*SUPPLIED["data"], *shared]) if dataset.is_own else dataset
    data = _settings("data", DataSettings, {key: value for key, value in nodes["data"].items() if key in shared})
    settings = {group: _settings(group, schema, nodes[group]) for group, schema in _SETTINGS.items()}

    for group, part in [*parts.items(), ("data", dataset)]:
        nodes[group] |= part.options | part.shared
    nodes["data"] |= dataclasses.asdict(data)
    nodes |= {group: dataclasses.asdict(each) for group, each in settings.items()}
    return Config(values=plain(top | nodes), **parts, dataset=dataset, data=data, **settings, **top)


@functools.cache
def _defaults(function: Callable[..., Any], supplied: tuple[str, ...] = ()) -> dict[str, Any]:
    return {
        name: p.default for name, p in parameters(function).items() if p.default is not p.empty and name not in supplied
    }


def read_group(group: str, node: dict[str, Any], trust: bool, given: Callable[..., Any] | None = None) -> Part:
    """The part that one group's node names. The node holds the group's shared keys."""
    keys = SHARED_KEYS.get(group, {})
    if group == "neuron" and isinstance(node.get("threshold"), list):  # one for each layer
        keys = keys | {"threshold": (list[float], None)}
    shared = {key: convert(f"{group}.{key}", node[key], kind) for key, (kind, _) in keys.items()}
    rest = {key: value for key, value in node.items() if key not in shared}
    configured = rest.keys() & CONFIGURABLE.get(group, ()) if rest.get(TARGET) is not None else ()
    supplied = [name for name in SUPPLIED.get(group, ()) if name not in configured]
    part = read_part(group, rest, PARTS[group], trust=trust, supplied=supplied, siblings=shared, given=given)
    if part.is_own:  # A default for features is the user's choice, and so belongs in the config.
        part = spell_out(part, [*(name for name in supplied if name != "features"), *shared])
    return dataclasses.replace(part, shared=shared)


def _settings(group: str, schema: type, node: Mapping[str, Any]) -> Any:
    return Part(group, group, schema, check_options(group, schema, node)).build()


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of a config with its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def neutral_keys(values: Mapping[str, Any]) -> set[str]:
    """The keys that say where and how a run is kept, and not what it computes."""
    data = values.get("data")
    named = isinstance(data, Mapping) and TARGET not in data and data.get("name") not in FOUND_BY_PATH
    return _NEUTRAL_KEYS | ({"data.root"} if named else set())


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys that affect the result and differ, with both values."""
    before, after, neutral = dict(flatten(old)), dict(flatten(new)), neutral_keys(new)
    changed = {key: (before.get(key), after.get(key)) for key in before | after if key not in neutral}
    return {key: pair for key, pair in changed.items() if repr(pair[0]) != repr(pair[1])}
