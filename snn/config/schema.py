"""The typed config: what the keys are, their ranges, and which of them decide a run's result."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal

from torch import nn

from snn.config.options import (
    OBJECT,
    TARGET,
    Objects,
    Part,
    as_node,
    check_options,
    convert,
    default_arguments,
    function_of,
    kind_of,
    parameters,
    spell_out,
)
from snn.data import FOUND_BY_PATH
from snn.data.dataset import Dataset
from snn.data.splits.roles import DataSettings
from snn.errors import InputError, check_count, check_positive, check_range
from snn.limits import check_size
from snn.ops.backend import Backend
from snn.registry import GROUPS, PARTS, SUPPLIED, plain
from snn.tasks.base import Metric, Task, selected_metric

Precision = Literal["auto", "fp32", "bf16", "fp16"]
CellNames = Literal["long", "short"]

Settings = dict[str, str]
"""Keys and values, as a user would type them."""

ARCHITECTURE = "architecture"
"""The one key of a model that was built already: a checksum of its layers, their sizes and their settings."""
SHARED_KEYS: dict[str, dict[str, tuple[Any, Any]]] = {
    "neuron": {
        "per_channel": (bool, False),
        "per_step_threshold": (bool, False),
        "per_channel_leak": (bool, False),
        "inclusive": (bool | None, None),
    },
    "surrogate": {"sharpness": (tuple[float, float] | None, None)},
    "loss": {"rate_penalty": (float, 0.0)},
}
"""Keys that go with every option of a group, with their types and defaults."""
NEURON_ARGUMENTS = {
    "per_channel": ("channels",),
    "per_step_threshold": ("threshold_steps",),
    "per_channel_leak": ("leak", "tau"),
    "inclusive": ("inclusive",),
}
"""For each shared key of the neuron, the arguments through which it can act."""
LAYERS = "neuron.layers"
"""Under it, by a layer's name, are the keys in which that layer differs, and the ``name`` of a neuron of its own."""
_CONFIGURABLE = {"neuron": ("features", "threshold_steps")}
"""The supplied arguments that a config may give to a part of the user's, in place of the trainer."""
_NEUTRAL_KEYS = {
    *("run_dir", "sweep_dir", "cell_names", "ignore_code_changes", "device", "devices", "recompute"),
    *("trainer.log_every", "trainer.checkpoint_minutes", "trainer.measure_memory"),
}


class Source(Enum):
    DEFAULT = auto()
    RUN = auto()
    """A saved run, which may be a stranger's."""
    FILE = auto()
    """A config file of the user's."""
    GIVEN = auto()
    """The command line, or the user's program."""


@dataclass(frozen=True)
class Request:
    """A config before it is checked, and who set each of its values."""

    values: dict[str, Any]
    sources: dict[str, Source] = field(default_factory=dict)
    """By dotted key, but for the defaults. A group's option is its ``name``."""
    choices: dict[str, str] = field(default_factory=dict)
    """The built-in options that the user chose, the experiment among them."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """What was given, as the command line has it."""
    objects: Objects = field(default_factory=dict)
    module: nn.Module | None = None
    """The model, if the user has built it."""
    trust: bool = False
    """Whether a saved run may name code to import."""
    swept: Collection[str] = ()
    """The keys that vary in its sweep."""
    rivals: Collection[str] = ()
    """The neurons that its sweep compares."""
    followed: dict[str, Any] = field(default_factory=dict)
    """The defaults among the values that follow its data and its model."""
    dataset: Dataset | None = field(default=None, repr=False, compare=False)
    """Its data, if that was read for them."""

    def source(self, key: str) -> Source:
        return self.sources.get(key, Source.DEFAULT)

    def trusts(self, group: str) -> bool:
        return self.trust or self.source(f"{group}.{TARGET}") in (Source.FILE, Source.GIVEN)


@dataclass(frozen=True)
class TrainerSettings:
    epochs: int
    select: str | None = None
    patience: int | None = None
    accumulate: int = 1
    clip_grad_norm: float | None = None
    ema_decay: float | None = None
    calibration_batches: int | None = None
    calibration_augment: bool = True
    train_only: tuple[str, ...] = ()
    sync_norm: bool = False
    log_every: int = 20
    checkpoint_minutes: float = 5
    measure_memory: bool = False

    def __post_init__(self) -> None:
        for name in ("accumulate", "log_every"):
            check_count(name, getattr(self, name))
        for name in ("epochs", "calibration_batches", "checkpoint_minutes"):
            check_range(name, getattr(self, name) or 0, 0)
        if self.patience is not None:
            check_count("patience", self.patience)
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


SETTINGS = {"data": DataSettings, "trainer": TrainerSettings, "distill": DistillSettings}
"""The keys that the trainer reads itself. Any others under ``data`` go to the dataset's reader."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """A checked config. ``values`` is the same as plain data: what ``config.yaml`` and checkpoints hold."""

    values: dict[str, Any]
    request: Request
    """What it was resolved from, which says who set each value."""
    model: Part
    neuron: Part
    neuron_lists: dict[str, list[Any]]
    """The keys that have a value for each layer. ``neuron`` has the first layer's."""
    layer_neurons: dict[str, Part]
    """By their names under ``neuron.layers``, those that take the place of ``neuron``."""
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
    cuda_graphs: bool | Literal["auto"] = "auto"
    deterministic: bool = False
    run_dir: str | None = None
    sweep_dir: str | None = None
    cell_names: CellNames = "short"
    ignore_code_changes: bool = False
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
        neurons = [self.neuron, *self.layer_neurons.values()]
        needs = {
            "surrogate.sharpness": (self.surrogate.shared["sharpness"], ("surrogate",)),
            # Integer spikes pass a gradient without a surrogate.
            "loss.rate_penalty": (self.loss.shared["rate_penalty"], ("surrogate", "max_spikes")),
        }
        for key, (given, arguments) in needs.items():
            if given and not any(part.takes(argument) for part in neurons for argument in arguments):
                raise InputError(f"{key} does not go with neuron={self.neuron.name}, which takes no {arguments[0]}.")
        if self.data.group is not None and not self.dataset.takes("group"):
            raise InputError(f"data={self.dataset.name} has no groups to choose from: leave data.group out.")
        if self.data.folds and self.dataset.options.get("test_speaker"):
            raise InputError("data.test_speaker and data.folds both choose the test split. Give one of them.")
        if self.demands_graphs and self.trainer.measure_memory:
            raise InputError("trainer.measure_memory cannot see inside a graph's replay. Leave out cuda_graphs=true.")
        if self.compile and self.recompute:
            raise InputError("compile=true does not go with recompute=true: the compiler plans memory. Choose one.")
        if self.compile and self.surrogate.shared["sharpness"]:
            raise InputError("compile=true does not go with surrogate.sharpness: each epoch would compile anew.")
        if self.teacher is not None and self.task.is_own:
            raise InputError(f"teacher does not go with task={self.task.name}: only it knows what its outputs mean.")
        if self.teacher and self.task.name == "regression" and self.distill.temperature != DistillSettings.temperature:
            raise InputError("distill.temperature softens logits, and task=regression has none. Leave it out.")

    @cached_property
    def bare_task(self) -> Task:
        """Without the model, it can read data and name its metrics, but not score."""
        return self.task.build(loss=self.loss.build(), model=None)

    @cached_property
    def selected(self) -> Metric:
        """Its value on the validation split picks the epoch, stops a run early, and is what a sweeper gets."""
        return selected_metric(self.bare_task.metrics, self.trainer.select)

    @property
    def demands_graphs(self) -> bool:
        """``cuda_graphs=true``, where ``auto`` would fall back to plain steps."""
        return self.cuda_graphs is True

    @property
    def own_parts(self) -> list[Part]:
        """Those that ``_target_`` names."""
        parts = (*vars(self).values(), *self.layer_neurons.values())
        return [part for part in parts if isinstance(part, Part) and part.is_own]

    @property
    def objects(self) -> Objects:
        """What they stand for, by which ``values`` can be parsed again."""
        return {part.group: part.function for part in self.own_parts}

    @property
    def has_own_data(self) -> bool:
        """Whether ``data.root`` says which data it is."""
        return has_own_data(self.values)

    @property
    def open_ended(self) -> bool:
        """Whether more epochs leave the earlier ones as they were, so that a run can be extended."""
        model = self.model.options
        narrows = model.get("max_delay") and model.get("learn_delays") and 0 < model.get("anneal_epochs", 0) < 1
        anneals = narrows or self.surrogate.shared["sharpness"] or not getattr(self.rule.function, "open_ended", True)
        return getattr(self.scheduler.build(), "open_ended", False) and not anneals


def parse_config(request: Request) -> Config:
    """Check every key and type of a ``request`` that lacks none."""
    values, groups = request.values, dict.fromkeys([*GROUPS, *SETTINGS])
    top = {key: value for key, value in values.items() if key not in groups}
    top = check_options("", Config, top, ["dataset", "values", "request", "neuron_lists", "layer_neurons"], groups)
    nodes = {group: dict(as_node(group, values.get(group))) for group in groups}
    function = function_of("neuron", nodes["neuron"], request.objects, trust=request.trusts("neuron"))
    kinds = {name: p.annotation for name, p in parameters(function).items() if p.annotation is not p.empty}
    kinds |= shared_keys("neuron") | {"threshold": float}
    layers, lists = layer_keys(nodes["neuron"]), _lists(kinds, nodes["neuron"])
    for name, keys in (item for item in layers.items() if not item[1].keys() & {"name", TARGET}):
        keys |= {key: convert(f"{LAYERS}.{name}.{key}", keys[key], kinds[key]) for key in keys if key in kinds}
    if "layers" not in parameters(function):
        nodes["neuron"].pop("layers", None)
    nodes["neuron"] |= {key: each[0] for key, each in lists.items()}
    parts: dict[str, Any] = {
        group: read_part(group, nodes[group], request.objects, request.trusts(group)) for group in GROUPS
    }
    neurons = _layer_neurons(layers, parts["neuron"], lists, request)
    settings = {}
    for group, part in parts.items():
        nodes[group] |= part.shared | part.options
    nodes["neuron"] |= lists | ({"layers": layers} if layers else {})
    for group, schema in SETTINGS.items():
        keys = parts["data"].shared if group == "data" else nodes[group]
        settings[group] = Part(group, group, schema, check_options(group, schema, keys)).build()
        nodes[group] |= {key: getattr(settings[group], key) for key in keys}
    own = {f"{group}.{key}" for group, part in parts.items() if part.is_own for key in part.options}
    own |= {f"{part.group}.{key}" for part in neurons.values() if part.is_own for key in part.options}
    for key, value in flatten(top | nodes):
        if key not in own:  # There the same name may mean anything.
            check_size(f"neuron.{key.rpartition('.')[2]}" if key.startswith(f"{LAYERS}.") else key, value)
    parts |= {"dataset": parts.pop("data"), "neuron_lists": lists, "layer_neurons": neurons}
    return Config(values=plain(top | nodes), request=request, **parts, **settings, **top)


def shared_keys(group: str) -> dict[str, Any]:
    """The keys that go with every option of ``group``, and their types."""
    if group == "data":
        return dict.fromkeys((each.name for each in dataclasses.fields(DataSettings)), Any)
    return {key: kind for key, (kind, _) in SHARED_KEYS.get(group, {}).items()}


def layer_keys(neuron: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By each name under ``neuron.layers``, its keys. A name may have dots, and so be nested."""
    node, layers = neuron.get("layers") or {}, dict[str, dict[str, Any]]()
    for path, value in flatten({LAYERS: node}) if isinstance(node, Mapping) or not neuron.get(TARGET) else ():
        name, _, key = path.removeprefix(LAYERS).removeprefix(".").rpartition(".")
        if not name:
            raise InputError(f"{path}={spell(value)} needs a layer and a key, as in {LAYERS}.neuron2.name=plif.")
        layers.setdefault(name, {})[key] = value
    return layers


def _lists(kinds: Mapping[str, Any], node: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A list has a value for each layer if its key's type takes no list."""
    lists = {}
    for key in (key for key in node if key in kinds and node[key] and isinstance(node[key], list)):
        try:
            convert(key, node[key], kinds[key])
        except InputError:
            lists[key] = [convert(f"neuron.{key}", value, kinds[key]) for value in node[key]]
    return lists


def _layer_neurons(layers: dict[str, Any], base: Part, lists: Collection[str], request: Request) -> dict[str, Part]:
    """Each gets those of its keys that were set for all layers, and its entry in ``layers`` is spelt out."""
    usual, neurons = plain(default_arguments(base.function)), {}
    typed = {key for key, source in request.sources.items() if source is not Source.RUN} | request.followed.keys()
    common = {k: v for k, v in base.options.items() if plain(v) != usual.get(k) or f"neuron.{k}" in typed}
    for name, keys in layers.items():
        group = f"{LAYERS}.{name}"
        for key in keys.keys() & {*base.options, *base.shared}:  # What the user sets anew holds for a saved layer too.
            if (request.source(f"neuron.{key}"), request.source(f"{group}.{key}")) == (Source.GIVEN, Source.RUN):
                del keys[key]
        if keys.keys() & {"name", TARGET}:
            function = function_of(group, keys, request.objects, trust=request.trusts(group))
            node = {key: default for key, (_, default) in SHARED_KEYS["neuron"].items()}
            node |= {} if TARGET in keys else default_arguments(function, SUPPLIED["neuron"])
            node |= {"detach_reset": False} if keys.get("name") == "rlif" else {}  # as in any recurrent layer
            node |= suited(function, common | base.shared) | keys
            part = neurons[name] = read_part(group, node, request.objects, request.trusts(group))
            layers[name] = keys | {k: v for k, v in (part.shared | part.options).items() if k in keys or k not in lists}
    return neurons


def suited(neuron: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Those of ``keys`` that can act on ``neuron``."""
    taken = parameters(neuron).keys()
    return {key: value for key, value in keys.items() if taken & {*NEURON_ARGUMENTS.get(key, [key])}}


def read_part(group: str, node: dict[str, Any], objects: Objects, trust: bool) -> Part:
    kinds = shared_keys(kind_of(group))
    function, target = function_of(group, node, objects, trust=trust), node.get(TARGET)
    # A reader of the user's that has groups or folds of its own gets those keys in place of the trainer.
    taken = {"group", "folds", "fold"} & kinds.keys() & parameters(function).keys() if target else set()
    shared = {key: convert(f"{group}.{key}", node[key], kind) for key, kind in kinds.items() if key not in taken}
    unset = [key for key in taken if node[key] is None]
    options = {key: value for key, value in node.items() if key not in (*shared, *unset, "name", TARGET)}
    configured = () if target is None else options.keys() & _CONFIGURABLE.get(kind_of(group), ())
    supplied = [name for name in SUPPLIED[kind_of(group)] if name not in configured]
    options = check_options(group, function, options, supplied, shared)
    part = Part(group, str(target or node["name"]), function, options, shared, given=function is objects.get(group))
    for key, arguments in NEURON_ARGUMENTS.items():
        if shared.get(key) and not any(map(part.takes, arguments)):
            raise InputError(f"{group}.{key} does not go with neuron={part.name}, which takes no {arguments[0]}.")
    # A default for features is the user's choice, and so belongs in the config.
    return spell_out(part, [*(name for name in supplied if name != "features"), *shared]) if part.is_own else part


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of a config with its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def has_own_data(values: Mapping[str, Any]) -> bool:
    """Whether a config's data is the user's, and no dataset that is known by its name."""
    data = values.get("data")
    return not isinstance(data, Mapping) or data.get(TARGET) is not None or data.get("name") in FOUND_BY_PATH


def neutral_keys(values: Mapping[str, Any]) -> set[str]:
    """The keys that say where and how a run is kept, and not what it computes."""
    return _NEUTRAL_KEYS if has_own_data(values) else _NEUTRAL_KEYS | {"data.root"}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys that affect the result and differ, with both values."""
    before, after, neutral = dict(flatten(old)), dict(flatten(new)), neutral_keys(new)
    changed = {key: (before.get(key), after.get(key)) for key in before | after if key not in neutral}
    return {key: pair for key, pair in changed.items() if repr(pair[0]) != repr(pair[1])}


def listed(changes: Mapping[str, tuple[Any, Any]]) -> str:
    """Such as ``neuron (lif there, plif here), timesteps (4 there, 8 here)``."""
    return ", ".join(f"{key.removesuffix('.name')} ({old} there, {new} here)" for key, (old, new) in changes.items())


def read_settings(values: Mapping[str, Any]) -> Settings:
    """All that decides a run's result, but for the seed. ``optimizer.name`` becomes ``optimizer``."""
    skipped = neutral_keys(values) | {"seed"}
    leaves = {key: value for key, value in flatten(values) if key not in skipped}
    if leaves.get("finetune") is not None:  # It is the same run.
        leaves["init_from"] = None
    if f"model.{ARCHITECTURE}" in leaves and str(leaves.get(f"model.{TARGET}")).startswith(OBJECT):
        # It came with neurons and norms of its own, and the config's were not used.
        unused = {key for key in leaves if key.partition(".")[0] in ("neuron", "norm", "surrogate")}
        leaves = {key: value for key, value in leaves.items() if key not in unused - {"surrogate.sharpness"}}
    layers = {f"{LAYERS}.{name}": keys for name, keys in layer_keys(values.get("neuron") or {}).items()}
    for group, keys in layers.items():  # Of a neuron's many keys, only those are shown that are not at their defaults.
        if (neuron := PARTS["neuron"].get(keys.get("name", ""))) is not None:
            usual = plain(default_arguments(neuron)) | {key: pair[1] for key, pair in SHARED_KEYS["neuron"].items()}
            for key in (key for key in keys if keys[key] == usual.get(key, ...)):
                leaves.pop(f"{group}.{key}", None)
    for group in (*GROUPS, *layers):
        name, target = leaves.pop(f"{group}.name", None), leaves.pop(f"{group}.{TARGET}", None)
        if target or name:
            leaves[group] = target or name
    return {key: spell(value) for key, value in leaves.items()}


def spell(value: Any) -> str:
    """One spelling for each value, so that ``1`` and ``1.0`` are the same setting."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
