"""YAML as people type it. A value means what it would on the command line, and not what YAML 1.1 makes of it."""

import itertools
import re
from collections.abc import Hashable
from typing import Any, ClassVar

import yaml
from yaml.constructor import ConstructorError

from snn.limits import SIZES

_TAG = "tag:yaml.org,2002:"
_WHOLE = r"(0|[1-9](_?\d)*)"
# There, 010 is 8 and 1:30 is 90, while 1e-3 and None are text. Here the first two are text, which a key's type reads.
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?{_WHOLE}",
    "float": rf"[-+]?(({_WHOLE}\.\d*|\.\d+)([eE][-+]?\d+)?|{_WHOLE}[eE][-+]?\d+|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_FRACTIONAL = {"width", "mlp_ratio", "window_ms"}
_COUNTS = {key.rpartition(".")[2] for key in (*SIZES, "train_limit", "test_limit")} - _FRACTIONAL


class TypedLoader(yaml.SafeLoader):
    """It refuses what has two readings."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + kind, re.compile(f"(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
    }

    def construct_scalar(self, node: Any) -> Any:
        if getattr(node, "style", "") == '"' and len(node.value) > 2 and re.search(r"[\x00-\x1f]", node.value):
            raise _error(node, "a backslash in double quotes is an escape, so put a path in single quotes")
        return super().construct_scalar(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, value in (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode)):
            if key.value in lines:
                raise _error(key, f"{key.value} is given in line {lines[key.value]} too, so join the two")
            lines[key.value] = key.start_mark.line + 1
            if "." in key.value and key.value.partition(".")[0].isidentifier() and not node.start_mark.column:
                raise _error(key, f"write {key.value} as nested keys, each on a line of its own")
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if key.value in _COUNTS and re.fullmatch(r"\d{1,3}\.000", str(item.value)):
                    raise _error(item, f"{key.value} is a count, so write {item.value} with no point")
        if node.flow_style:
            _check_commas([item for pair in node.value for item in pair], spaced=True)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        gaps = [after.start_mark.index - before.end_mark.index for before, after in itertools.pairwise(node.value)]
        if node.flow_style:
            _check_commas(node.value, spaced=any(gap > 1 for gap in gaps))
        return super().construct_sequence(node, deep)


def _check_commas(items: list[yaml.Node], *, spaced: bool) -> None:
    """``[0,5, 0,7]`` and ``[1,024]`` are hardly meant as four and two numbers, though ``[64,64]`` is as two."""
    for before, after in itertools.pairwise(items):
        text, touching = f"{before.value},{after.value}", after.start_mark.index - before.end_mark.index == 1
        if touching and re.fullmatch(r"-?\d+,\d+" if spaced else r"-?\d+,0\d+", text):
            raise _error(
                before, f"{text} may be one number or two, so write a decimal point, or a space after the comma"
            )


def _error(node: yaml.Node, problem: str) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)
