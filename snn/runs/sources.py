"""The files of a user's part: a checksum of each as it is, and one of what the part uses of it."""

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from snn.fingerprint import FRAMEWORKS, is_library

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOKUPS = {"getattr", "globals", "vars", "eval", "exec", "__dict__", "__subclasses__", "__init_subclass__"}
"""With one of these, code can reach a definition that it does not name."""


@functools.cache  # The code that runs is the code that was imported, whatever has happened to its file since.
def checksums(target: str, version: object) -> tuple[dict[str, str], dict[str, str]]:
    """Of the text and of the logic, for the module that has ``target`` and for the user's modules that it imports.

    ``version`` stands for what was imported. It is another after a reload, and then the files are read anew.
    """
    module, _, name = target.rpartition(".")
    sources = _read(module)
    trees = {each: _statements(source, script=each == "__main__") for each, source in sources.items()}
    used, tops = _used(trees, name), {each.partition(".")[0] for each in sources}
    logic = {
        each: ascii([list(_facts(kept)) for node in tree if (kept := _part_in_use(node, used, tops))]).encode()
        for each, tree in trees.items()
    }
    texts, logics = ({each: hashlib.sha256(v).hexdigest()[:16] for each, v in of.items()} for of in (sources, logic))
    return texts, logics


def _read(module: str) -> dict[str, bytes]:
    file = getattr(sys.modules.get(module), "__file__", None)
    package = module.partition(".")[0]
    if file is None or package in FRAMEWORKS:
        return {}
    home = Path(file).parents[module.count(".") + (Path(file).stem == "__init__")]
    folders = [folder for folder in map(Path, sys.path) if not is_library(folder)]
    found, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if name in found or top in FRAMEWORKS:
            continue
        # A script is ``__main__`` whatever its file is called.
        path = Path(file) if name == module else _find(name, [home] if top == package else folders)
        if path is not None and path.is_file():
            found[name] = source = path.read_bytes().replace(b"\r\n", b"\n")
            waiting += _imports(source, name if path.stem == "__init__" else name.rpartition(".")[0])
    return dict(sorted(found.items()))


def _find(module: str, folders: list[Path]) -> Path | None:
    """By its file alone, since ``find_spec`` would import its parents."""
    stem = Path(*module.split("."))
    candidates = (folder / name for folder in folders for name in (stem / "__init__.py", f"{stem}.py"))
    return next((path for path in candidates if path.is_file()), None)


def _statements(source: bytes, *, script: bool = True) -> list[ast.stmt]:
    """Those that run: only a ``script`` runs what stands under ``if __name__ == "__main__"``."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):  # A module that is never imported need not be Python.
        return [ast.Expr(ast.Constant(source))]
    guards = [node for node in body if isinstance(node, ast.If) and not node.orelse and not script]
    unrun = [node for node in guards if ast.unparse(node.test) == "__name__ == '__main__'"]
    return [node for node in body if node not in unrun and not _is_docstring(node)]


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module, also inside functions."""
    for node in (node for statement in _statements(source) for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _used(trees: dict[str, list[ast.stmt]], name: str) -> set[str] | None:
    """Every word in the code that ``name`` can reach, in whichever module. ``None`` stands for all."""
    words, waiting = {name}, [node for tree in trees.values() for node in tree]
    tops = {module.partition(".")[0] for module in trees}
    while reached := [node for node in waiting if _part_in_use(node, words, tops) is node]:
        words |= {fact for node in reached for fact in _facts(node) if isinstance(fact, str)}
        waiting = [node for node in waiting if node not in reached]
    return None if words & _LOOKUPS else words


def _part_in_use(node: ast.stmt, used: set[str] | None, own: set[str]) -> ast.stmt | None:
    """A definition or a library's name counts only if it is ``used``, so that a file can gain a second neuron."""
    if used is None:
        return node
    if isinstance(node, _DEFINITIONS):  # A decorator may enter it in a table.
        return node if node.name in used or node.decorator_list else None
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        module, level = getattr(node, "module", None), getattr(node, "level", 0)
        if not (level or any((module or alias.name).partition(".")[0] in own for alias in node.names)):
            names = [alias for alias in node.names if (alias.asname or alias.name).partition(".")[0] in {*used, "*"}]
            return ast.ImportFrom(module, names, 0) if names else None
    return node


def _facts(value: object) -> Iterator[object]:
    """Unlike ``ast.dump``, they are the same in every version of Python, which adds only fields that are empty."""
    if isinstance(value, ast.Constant):
        yield from (ast.Constant.__name__, value.value)
    elif isinstance(value, ast.AST):
        yield type(value).__name__
        for name, field in ast.iter_fields(value):
            if field not in (None, []):
                yield (name,)
                yield from _facts(field)
        yield ()
    elif isinstance(value, list):
        yield from (fact for item in value if not _is_docstring(item) for fact in _facts(item))
    else:
        yield value


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
