"""Load a kernel file with one program's functions written into it.

Numba's disk cache and Triton both need their source in a real file, so the copy goes to the user's cache folder.
The kernel files are only ever loaded from there: Numba refuses a file in a folder that it cannot write to.
"""

import atexit
import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from snn.files import cache_root, write_text

_OPS = Path(__file__).parents[1]


@functools.cache
def specialize(package: str, functions: str = "") -> ModuleType:
    """A copy of ``package``'s kernels, in which the source ``functions`` replaces those of the same names."""
    source = (_OPS / package / "kernels.py").read_text(encoding="utf-8") + functions
    # Numba would not notice a change in the one file that kernels import.
    digest = hashlib.sha256(source.encode() + (_OPS / "winograd" / "vectors.py").read_bytes()).hexdigest()
    name = f"snn_{package}_kernels_{digest[:16]}"
    spec = importlib.util.spec_from_file_location(name, _store(f"{name}.py", source))
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Numba's cache looks the module up by name.
    spec.loader.exec_module(module)
    return module


def _store(filename: str, source: str) -> Path:
    try:
        path = cache_root() / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(path.parent)
        if not path.exists() or path.read_bytes() != source.encode():
            write_text(path, source)
    except (OSError, RuntimeError):  # No writable home: the kernel is compiled anew in each process.
        path = Path(tempfile.mkdtemp(prefix="snn-")) / filename
        atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
        write_text(path, source)
    return path
