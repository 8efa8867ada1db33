"""From a node of the config to a call. A function's signature is the schema of the node that configures it."""

import dataclasses
import functools
import importlib
import inspect
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import nn
from torch.optim import lr_scheduler

from snn.errors import InputError, UnknownKey, check_choice, suggest
from snn.layers.norms import Norm
from snn.neurons.base import Neuron
from snn.neurons.declared import constructor_parameters, declared
from snn.optim.optimizers import with_groups
from snn.optim.schedules import FROM_THE_RUN, TorchSchedule
from snn.registry import PARTS, SUPPLIED, discover, plain
from snn.surrogate import Triangle
from snn.tasks.base import LOSS_ARGUMENTS, NAMES

for _package in ("layers", "neurons", "models", "optim", "tasks", "learning"):
    discover(f"snn.{_package}")

TARGET = "_target_"
OBJECT = "<object>"
"""In a ``_target_``, it stands for the module of something that was given to ``snn.fit`` and cannot be imported."""

Objects = Mapping[str, Callable[..., Any]]
"""By group, what its ``_target_`` stands for, so that nothing is imported."""

OF_PYTORCH = {
    (group, name): kind
    for group, module, base in (
        ("optimizer", torch.optim, torch.optim.Optimizer),
        ("scheduler", lr_scheduler, lr_scheduler.LRScheduler),
    )
    for name in module.__all__
    if inspect.isclass(kind := getattr(module, name)) and issubclass(kind, base) and kind is not base
}
"""The classes that are options under their own names, as in ``optimizer=Adamax``."""


@dataclass(frozen=True)
class Part:
    """One option of a config group: the function that it names, and the checked keys that it gives."""

    group: str
    name: str
    function: Callable[..., Any]
    options: dict[str, Any]
    shared: dict[str, Any] = field(default_factory=dict)
    """The group's keys that the trainer reads itself, whichever the option."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """For a part of the user's: those of the options that its signature gave."""
    given: bool = False
    """Whether the function came as an object, and was not imported."""

    @property
    def is_absent(self) -> bool:
        """Whether it was an object of another program, so that it cannot be built."""
        return isinstance(self.function, Absent)

    def require(self) -> None:
        if isinstance(self.function, Absent):
            self.function.refuse()

    @property
    def is_own(self) -> bool:
        """Whether it is the user's, so that ``name`` is its import path."""
        return "." in self.name

    def takes(self, argument: str) -> bool:
        return self.is_absent or argument in parameters(self.function)

    def lacks(self, argument: str) -> bool:
        """Whether it takes ``argument``, and has neither a default nor a key for it."""
        parameter = parameters(self.function).get(argument)
        return parameter is not None and parameter.default is parameter.empty and argument not in self.options

    def build(self, **context: Any) -> Any:
        """Call the function with the options, and with those arguments in ``context`` that it takes."""
        supplied = {name: value for name, value in context.items() if self.takes(name)}
        try:
            return self.function(**supplied, **self.options)
        except InputError as error:
            if error.key not in self.options:
                raise
            raise InputError(f"{self.group}.{error}", key=f"{self.group}.{error.key}") from None


@dataclass(frozen=True)
class Absent:
    """In the place of such an object, so that a run opens for all that does not need it."""

    group: str
    target: str

    def __call__(self, **keys: Any) -> Any:
        return self.refuse if self.group == "loss" else self.refuse()  # Scoring builds the loss, and never calls it.

    def refuse(self, *arguments: Any) -> Any:
        if self.group == "data":
            raise InputError(
                "This model's data was given in Python, or not at all, so no file says where it is. Name some, as in "
                "data=cifar10, or data=arrays data.root=FILE.npz."
            )
        raise InputError(
            f"{self.group}={self.target} was an object in a Python program, and cannot be imported. In Python, give it "
            f"again, as in snn.load(RUN, {self.group}=...). For snn eval or snn train, put its code in a file, and add "
            f"{self.group}.{TARGET}=module.Name."
        )


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """By name, with annotations resolved. A neuron's ``**options`` stand for the arguments of its parents."""
    if isinstance(function, functools.partial):
        free = declared(function).keys() - function.keywords.keys()
        taken = (declared(function.func).keys() - free) | function.keywords.keys()
        return {name: p for name, p in parameters(function.func).items() if name not in taken}
    is_neuron = isinstance(function, type) and issubclass(function, Neuron)
    return constructor_parameters(function) if is_neuron else declared(function)


def default_arguments(function: Callable[..., Any], supplied: Collection[str] = ()) -> dict[str, Any]:
    return {
        name: p.default for name, p in parameters(function).items() if p.default is not p.empty and name not in supplied
    }


def kind_of(group: str) -> str:
    """``neuron`` also for one layer's own, whose group is ``neuron.layers.NAME``."""
    return group.partition(".")[0]


def function_of(group: str, node: Mapping[str, Any], objects: Objects, *, trust: bool) -> Callable[..., Any]:
    """The built-in part that ``name`` gives, or the user's own at ``_target_``, unless that is among ``objects``."""
    name, target, options = node.get("name"), node.get(TARGET), PARTS[kind_of(group)]
    if target is not None:
        function = objects[group] if group in objects else _import_target(group, target, trust)
        if group == "optimizer" and _takes_first(function, "params", (*node, *SUPPLIED[group])):
            return _optimizer_of(function)
        if group == "scheduler" and _takes_first(function, "optimizer", node):
            return _scheduler_of(function)
        is_loss = group == "loss" and inspect.isfunction(getattr(function, "func", function))
        return _factory_of(function) if is_loss and _takes_outputs(function, node) else function
    if name is None:
        raise InputError(
            f"{group} has no name. In its config file, write 'name: OPTION' or '{TARGET}: module.Name'. "
            f"The options are: {', '.join(sorted(options))}."
        )
    check_choice(group, name, options)
    return options[name]


def takes_any_key(function: Callable[..., Any]) -> bool:
    bare_module = getattr(function, "__init__", None) is nn.Module.__init__  # It declares **kwargs, and takes none.
    return not bare_module and any(p.kind is p.VAR_KEYWORD for p in parameters(function).values())


def as_node(group: str, node: Any) -> Mapping[str, Any]:
    if not isinstance(node, Mapping):
        raise InputError(
            f"{group} must hold keys and values, but is {node!r}. "
            f"In a config file, choose an option under defaults, as in '- override /{group}: NAME'."
        )
    return node


def targets_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """By group, the ``_target_`` that a config names, or ``None``."""
    return {group: node.get(TARGET) if isinstance(node := values.get(group), Mapping) else None for group in PARTS}


def check_options(
    group: str,
    function: Callable[..., Any],
    options: Mapping[str, Any],
    supplied: Collection[str] = (),
    siblings: Collection[str] = (),
) -> dict[str, Any]:
    """``options`` in the types that ``function`` declares. Unknown and missing keys are refused.

    ``supplied`` are the arguments that the trainer passes. ``siblings`` are the group's keys that are read elsewhere.
    """
    prefix = f"{group}." if group else ""
    named = {p.name: p for p in parameters(function).values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    keys = [name for name in named if name not in supplied]
    for key in options:
        if key in supplied:
            raise InputError(f"{prefix}{key} cannot be set here: the trainer supplies it. Leave it out.")
        if key not in keys and not takes_any_key(function):
            known = [prefix + name for name in (*keys, *siblings)]
            raise UnknownKey(f"{prefix}{key} is not a key. {suggest(f'{prefix}{key}', known)}", key=f"{prefix}{key}")
    for key in keys:
        if key not in (*options, *siblings) and named[key].default is inspect.Parameter.empty:
            cure = f"add it to the config file, or give +{prefix}{key}=VALUE"
            raise InputError(f"{prefix}{key} has no value: {cure}.{f' {LOSS_ARGUMENTS}' * (group == 'loss')}")
    types: dict[str, Any] = {name: bool for name, p in named.items() if isinstance(p.default, bool)}
    types |= {name: p.annotation for name, p in named.items() if p.annotation is not p.empty}
    for key, value in options.items():  # With no annotation, a number in quotes would reach the part as text.
        numeric = key in named and key not in types and isinstance(named[key].default, (int, float))
        if numeric and isinstance(value, str) and re.fullmatch(r"[-+]?[.,]?\d[-+.,:\deE]*", value):
            types[key] = int if value.lstrip("+-").isdecimal() else float
    return {key: convert(prefix + str(key), value, types.get(key, Any)) for key, value in options.items()}


def convert(key: str, value: Any, annotation: Any) -> Any:
    """``value`` as ``annotation``, so that ``no`` is false and not a string that counts as true."""
    if isinstance(value, bool) and annotation is not Any and bool not in (annotation, *typing.get_args(annotation)):
        # YAML reads a bare no, off, yes or on as a truth value, and pydantic would take that for 0 or 1.
        raise InputError(f"{key}={str(value).lower()} is refused: it is no switch, and takes a number or a name.")
    if type(value) is annotation:
        return value
    if typing.get_origin(annotation) is typing.Literal:
        check_choice(key, value, typing.get_args(annotation))
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].partition(",")[0].replace("Input should be", "give")
        reason += "".join(f" or {e['ctx']['expected']}" for e in error.errors()[1:] if e["type"] == "literal_error")
        if re.search(r"'-?\d+,\d+'", repr(value)):
            reason += ", with a point for decimals and no comma"
        raise InputError(f"{key}={value!r} is refused: {reason}.") from None


def is_absent(target: object) -> bool:
    """Whether a ``_target_`` names an object of another program."""
    module, _, name = str(target).rpartition(".")
    return module == OBJECT or (module == "__main__" and not hasattr(sys.modules[module], name))


def _import_target(group: str, target: object, trust: bool) -> Callable[..., Any]:
    if not isinstance(target, str):
        raise InputError(f"{group}.{TARGET}={target!r} is no import path: write it as module.Name.")
    module, _, name = target.rpartition(".")
    if is_absent(target):
        return Absent(group, target)
    if f"{module}.".startswith("torch.optim.") and (group, name) in OF_PYTORCH:  # It is no stranger's code.
        return OF_PYTORCH[group, name]
    if not trust:
        raise InputError(
            f"{group}.{TARGET}={target} would import and run code. If you trust this checkpoint's author, "
            "say so with snn.load(..., trust=True), or with --trust on the command line."
        )
    if str(Path.cwd()) not in sys.path:  # An installed command does not look in the working folder by itself.
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{group}.{TARGET}={target} cannot be imported ({error}). "
            "Write it as module.Name, with module.py in the working folder or on PYTHONPATH."
        ) from None
    if not callable(found):
        raise InputError(f"{group}.{TARGET}={target} is no class or function: name one, as in module.Name.")
    return found


def is_a_loss(function: Callable[..., Any]) -> bool:
    """Whether it needs the steps, the labels, and nothing else that the trainer does not supply."""
    is_class = inspect.isclass(getattr(function, "func", function))
    return not is_class and _takes_outputs(function, ()) and all(p.name in NAMES for p in _required(function)[2:])


def _takes_outputs(function: Callable[..., Any], keys: Collection[str]) -> bool:
    """A loss's first two arguments are the steps and the labels. Its factory needs nothing but the ``keys``."""
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in keys for p in _required(function)[:2]) == 2


def _takes_first(function: Callable[..., Any], name: str, keys: Collection[str]) -> bool:
    """Whether its first argument is ``name``. A lambda's only one may have any name that is not among the ``keys``."""
    names = [p.name for p in _required(function)]
    is_lambda = getattr(function, "__name__", "") == "<lambda>"
    return names[:1] == [name] or (is_lambda and len(names) == 1 and names[0] not in keys)


def _required(function: Callable[..., Any]) -> list[inspect.Parameter]:
    named = (p for p in parameters(function).values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p for p in named if p.default is p.empty]


@functools.cache  # A run's record of the user's code goes by this object.
def _factory_of(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Its arguments, and so the config's keys, are those of ``loss`` that the trainer does not supply."""
    return _with_keys(functools.partial, loss, (p for p in [*parameters(loss).values()][2:] if p.name not in NAMES))


@functools.cache
def _optimizer_of(kind: Callable[..., Any]) -> Callable[..., Any]:
    """For a class of ``torch.optim``, or its like. The keys are its arguments, and those of our parameter groups."""
    ours, theirs = ([*parameters(function).values()] for function in (with_groups, kind))
    return _with_keys(with_groups, kind, (*ours[1:-1], *theirs[1:]))


@functools.cache
def _scheduler_of(kind: Callable[..., Any]) -> Callable[..., Any]:
    """For a scheduler of PyTorch's, or its like. The keys are its arguments, and how often it steps."""
    keys = {name: p for name, p in [*parameters(kind).items()][1:] if name != "last_epoch"}
    # These two have defaults that know nothing of the run.
    blind = getattr(kind, "func", kind) in (lr_scheduler.PolynomialLR, lr_scheduler.ReduceLROnPlateau)
    for name, p in keys.items():
        if name in FROM_THE_RUN and (blind or p.default is p.empty):
            keys[name] = p.replace(default=None, annotation=Any if p.annotation is p.empty else p.annotation | None)
        elif typing.get_origin(p.annotation) is Iterable:  # pydantic would make that a generator.
            keys[name] = p.replace(annotation=list[int])
    return _with_keys(TorchSchedule, kind, [parameters(TorchSchedule)["interval"], *keys.values()])


def _with_keys(build: Callable[..., Any], kind: Any, arguments: Iterable[inspect.Parameter]) -> Callable[..., Any]:
    """A function that gives ``build(kind, **keys)``, and declares these ``arguments`` as its keys."""

    def factory(**keys: Any) -> Any:
        return build(kind, **keys)

    vars(factory)["_stands_for"] = factory if build is functools.partial else kind  # as a run records it
    named = {p.name: p for p in arguments if p.kind is not p.VAR_POSITIONAL}
    factory.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in named.values()]
    )
    return factory


def spell_out(part: Part, skipped: Collection[str]) -> Part:
    """``part`` with each missing key whose default, read back from a config, builds the same thing.

    So a run's config holds every value that a user's part ran with.
    """
    own, defaults = declared(part.function), {}
    for name, parameter in parameters(part.function).items():
        if name in (*part.options, *skipped) or parameter.default is parameter.empty:
            continue
        try:
            value = convert(
                name, plain(parameter.default), Any if parameter.annotation is parameter.empty else parameter.annotation
            )
        except InputError:
            continue
        survives = type(value) is type(parameter.default) and repr(value) == repr(parameter.default)
        if survives and (name in own or _is_handed_on(part, name, value)):
            defaults[name] = value
    return dataclasses.replace(part, options=part.options | defaults, defaults=plain(defaults))


def _is_handed_on(part: Part, name: str, value: Any) -> bool:
    """Whether a neuron leaves this argument of its parent alone. It may as well fix it, or have its own default."""

    def described(options: dict[str, Any]) -> list[Any]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            context = {"norm": Norm(2), "timesteps": 2, "surrogate": Triangle()}
            context |= {"features": 2} if part.lacks("features") else {}
            neuron = dataclasses.replace(part, options=options).build(**context)
        attributes = [{k: v for k, v in vars(m).items() if isinstance(v, int | float | str)} for m in neuron.modules()]
        return [
            attributes,
            {key: (t.tolist(), t.requires_grad) for key, t in neuron.state_dict(keep_vars=True).items()},
        ]

    try:
        return described(part.options) == described(part.options | {name: value})
    except Exception:  # If the neuron is at fault, building the model says so.
        return False
