"""Describing what snn offers as plain data, and comparing that with what a release offered.

A path is ``module:attribute``, since ``snn.models.mlp`` is both a function and a module. ``measure_cost():save`` is
an attribute of what that function returns.
"""

import ast
import dataclasses
import functools
import inspect
import io
import os
import pkgutil
import re
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import torch
import yaml

import snn
from snn.cli import main

RELEASE = Path(__file__).with_name("v0.1.0")


def own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "snn"]


@functools.cache
def results():
    """What the documented functions return. The classes themselves have no public name."""
    torch.manual_seed(0)
    model = snn.models.mlp(4, (), num_classes=2, timesteps=2, hidden=(4,))
    x, labels = torch.rand(4, 4), torch.arange(4) % 2
    names = [f"measure_{what}" for what in ("activity", "cost", "errors", "latency", "robustness")]
    found = {f"{name}()": getattr(snn.analysis, name)(model, [(x, labels)]) for name in names}
    with snn.record(model) as found["record()"]:
        model(x)
    report = snn.check_backward(snn.activations.LeakyReLU(), x, device="cpu")
    parts = {"": report, ".backwards[0]": report.backwards[0], ".differences['slope']": report.differences["slope"]}
    return found | {f"check_backward(){part}": value for part, value in parts.items()}


def _literal(value):
    """A default as source code, with no module and no address."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return value.__name__
    if dataclasses.is_dataclass(value):  # The class has a line of its own for its defaults, and may gain fields.
        changed = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
        return f"{type(value).__name__}({', '.join(f'{name}={getattr(value, name)!r}' for name in changed)})"
    return repr(value)


class _Source(str):
    __repr__ = str.__str__


def signature(function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Source(_literal(p.default)))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _describe_member(owner, name):
    cls = owner if inspect.isclass(owner) else type(owner)
    if dataclasses.is_dataclass(cls) and name in {field.name for field in dataclasses.fields(cls)}:
        return "attribute"
    member = inspect.getattr_static(cls, name)
    if isinstance(member, property | functools.cached_property):
        return "settable" if getattr(member, "fset", None) else "attribute"
    if isinstance(member, classmethod | staticmethod):
        return f"{type(member).__name__} {signature(getattr(cls, name))}"
    return f"method {signature(member)}" if callable(member) else f"constant {member!r}"


def describe(path):
    """The kind of thing at ``path``, then its signature, its value or the names that it holds."""
    root, _, dotted = path.partition(":")
    *owners, name = dotted.split(".")
    try:
        owner = results()[root] if "()" in root else pkgutil.resolve_name(f"{root}:{'.'.join(owners)}")
        if not inspect.ismodule(owner):
            return _describe_member(owner, name)
        value = getattr(owner, name)
    except (AttributeError, ImportError):
        return "missing"
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value):  # A constructor that is PyTorch's or Python's is theirs to change.
        return f"class {signature(value) if any('__init__' in vars(base) for base in own_classes(value)) else '()'}"
    if callable(value):
        return f"function {signature(value)}"
    return f"{type(value).__name__} {sorted(value)}" if isinstance(value, dict | list | tuple) else type(value).__name__


def _parameters(text):
    """By name: the kind, the position if a caller can rely on it, and the default."""
    found = ast.parse(f"def f{text}: pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [*[None] * (len(positional) - len(found.defaults)), *found.defaults]
    rows = [
        (p, "positional only" if p in found.posonlyargs else "positional", place, defaults[place])
        for place, p in enumerate(positional)
    ]
    rows += [(p, "keyword only", None, default) for p, default in zip(found.kwonlyargs, found.kw_defaults, strict=True)]
    rows += [(found.vararg, "*", len(positional), None), (found.kwarg, "**", None, None)]
    return {p.arg: (kind, place, default and ast.unparse(default)) for p, kind, place, default in rows if p}


def keeps(old, new):
    """Whether a program that was written for the description ``old`` works with ``new``."""
    (kind, _, before), (new_kind, _, after) = old.partition(" "), new.partition(" ")
    if kind != new_kind:
        return (kind, new_kind) == ("attribute", "settable")
    if kind in ("dict", "list", "tuple"):
        return set(ast.literal_eval(before)) <= set(ast.literal_eval(after))
    if kind == "constant" or not before:
        return before == after
    before, after = _parameters(before), _parameters(after)
    added = [after[name] for name in after.keys() - before.keys()]
    return before.items() <= after.items() and all(default or "*" in sort for sort, _, default in added)


def output(*arguments):
    """What a command prints, on a terminal so wide that no help is wrapped."""
    with redirect_stdout(io.StringIO()) as text, mock.patch.dict(os.environ, COLUMNS="1000", NO_COLOR="1"):
        try:
            main(list(arguments))
        except SystemExit as stop:
            if stop.code:
                raise
    return text.getvalue()


def flatten(node, prefix=""):
    flat = {}
    for key, value in node.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def composed(*arguments):
    values = flatten(yaml.safe_load(output("train", "--cfg", "job", *arguments)))
    if values.get("sweep_dir"):
        values["sweep_dir"] = re.sub(r"(\$\{now:.*\}|\d{4}-[\d-]+)$", "TIME", values["sweep_dir"])
    return values


def changed(old, new):
    """The keys of ``old`` that ``new`` lacks or gives another value, with both. ``repr`` tells 1 from 1.0 and True."""
    pairs = {key: (value, new.get(key, "missing")) for key, value in old.items()}
    return {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def flags(command):
    """Each fact in a command's help. A metavariable's name and the wording, of a default too, may change."""
    usage, _, rest = output(command, "--help").partition("\n\n")
    required = usage.partition(f"snn {command}")[2]
    while (shorter := re.sub(r"\[[^][]*\]", "", required)) != required:
        required = shorter
    facts = {"required": sorted(re.findall(r"--[\w-]+", required))}
    facts["operands"] = len(re.sub(r"--[\w-]+ \S+", "", required).split())
    facts["more operands"] = usage.rstrip().endswith("...]")
    for head, text in re.findall(r"^  (-\S+(?: \S+)*)(.*(?:\n {4,}.*)*)", rest, re.MULTILINE):
        for flag, value in re.findall(r"(?:^|, )(-[\w-]+)(.*?)(?=, -|$)", head):
            facts[flag] = "values" if "..." in value else "value" if value else "switch"
            if choices := re.search(r"\{(.*)\}", value):
                facts |= {f"{flag} {choice}": "choice" for choice in choices[1].split(",")}
            if default := re.search(r"\(default: (\S+)\)", text):
                facts[f"{flag} default"] = default[1]
    return facts
