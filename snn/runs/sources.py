"""The source files behind a user's part: its module, and the user's modules that this imports."""

import ast
import functools
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

FRAMEWORKS = ("snn", "torch", "torchvision")  # A run records their versions.


@functools.cache  # The code that runs is the code that was imported, whatever has happened to its file since.
def checksums(module: str, part: object) -> dict[str, str]:
    """By module. ``part`` is what was imported from it: another object after a reload, and so read anew."""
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
            source = path.read_bytes().replace(b"\r\n", b"\n")
            found[name] = hashlib.sha256(source).hexdigest()[:16]
            waiting += _imports(source, name if path.stem == "__init__" else name.rpartition(".")[0])
    return dict(sorted(found.items()))


def is_library(folder: Path) -> bool:
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return any(folder.resolve().is_relative_to(Path(library).resolve()) for library in libraries)


def _find(module: str, folders: list[Path]) -> Path | None:
    """By its file alone, since ``find_spec`` would import its parents."""
    stem = Path(*module.split("."))
    candidates = (folder / name for folder in folders for name in (stem / "__init__.py", f"{stem}.py"))
    return next((path for path in candidates if path.is_file()), None)


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module, also inside functions."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # A module that is never imported need not be Python.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
