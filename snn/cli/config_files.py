"""Checking a user's config folder for what Hydra would misread, or pass over in silence."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult

from snn.api.keys import CONFIGS
from snn.config.options import TARGET
from snn.errors import InputError
from snn.registry import PARTS

_ENCODING = "utf-8-sig"


class FileConfigSource(file_config_source.FileConfigSource):
    """Finds ``@package`` behind a byte-order mark. A launcher's workers accept it only under the name of Hydra's."""

    def file(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        try:
            result = super().load_config(config_path)
            result.header = self._get_header_dict(path.read_text(_ENCODING))
        except ValueError as error:  # Such as a remark after @package. Hydra would not name the file.
            raise HydraException(f"Cannot read {path}: {error}") from None
        return result


@contextmanager
def own_file_source(source: type[FileConfigSource]) -> Iterator[None]:
    """Hydra's plugins can only add a scheme, and ``--config-dir`` always uses ``file``."""
    sources = SourcesRegistry.instance().types
    before, sources["file"] = sources.get("file", file_config_source.FileConfigSource), source
    try:
        yield
    finally:
        sources["file"] = before


def check_folder(folder: Path, *, added: bool) -> None:
    """``added`` is for ``--config-dir``, whose files come after the built-in ones."""
    if not folder.is_dir():
        raise InputError(f"The config folder {folder} does not exist: check the path.")
    for builtin in CONFIGS.rglob("*.yaml") if added and not folder.samefile(CONFIGS) else ():
        if (own := folder / builtin.relative_to(CONFIGS)).exists():
            raise InputError(f"{own} has the name of a built-in config, which Hydra would use instead. Rename it.")


def groups_with_own_parts(folders: Collection[Path], overrides: Collection[str]) -> set[str]:
    """The groups in which a user's file or override names a ``_target_``, whose keys Hydra cannot know."""
    files = [path for folder in folders for path in _config_files(folder) if TARGET.encode() in path.read_bytes()]
    named = {override.lstrip("+").partition(".")[0] for override in overrides if f".{TARGET}=" in override}
    # Outside a group's folder, as in an experiment, it may be any group's.
    return named | {
        group for path in files for group in PARTS if path.parent.name == group or path.parent.name not in PARTS
    }


def diagnose(folders: Collection[Path], names: Collection[str]) -> str | None:
    """After a config has failed: what is wrong with how one of its files was saved. ``names`` were asked for."""
    asked, seen = {name.lower() for name in names}, set()
    files = [path for folder in folders for path in _config_files(folder)]
    while path := next((path for path in files if path.stem.lower() in asked and path not in seen), None):
        seen.add(path)
        try:
            text = path.read_text(_ENCODING)
        except UnicodeDecodeError:
            return f"{path} is not in UTF-8. Save it as UTF-8."
        if fault := _fault(path, text):
            return f"{path} {fault}"
        defaults = re.findall(r"^\s*- .*?([\w.-]+)\s*$", text, re.MULTILINE)
        asked |= {name.lower() for name in defaults}
    return None


def _config_files(folder: Path) -> Iterator[Path]:
    for pattern in ("*", "*/*"):
        yield from (path for path in sorted(folder.glob(pattern)) if path.suffix.lower() in (".yaml", ".yml"))


def _fault(path: Path, text: str) -> str | None:
    if path.suffix != ".yaml":
        return f"is not found, since Hydra reads only files that end in .yaml. Rename it to {path.stem}.yaml."
    if space := re.search(r"^[^#\n]*?[\u00a0\u200b\u3000]", text, re.MULTILINE):
        return f"has an invisible or non-breaking space in line {text.count(chr(10), 0, space.end()) + 1}. Retype it."
    try:
        node = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            return f"has a tab in line {line + 1}, which YAML forbids. Use spaces."
        return f"is not valid YAML in line {line + 1}: {error.problem}."
    except yaml.YAMLError as error:
        return f"is not valid YAML: {error}"
    if node is not None and not isinstance(node, dict):
        return "must hold lines of the form 'key: value', with a space after the colon."
    if path.parent.name == "experiment" and "@package _global_" not in text:
        return "lacks the first line '# @package _global_', by which an experiment sets keys of the whole config."
    if "@package _global_" in text and not re.match(r"(\s*#\s*@.*\n)*\s*#\s*@package", text):
        return "has a comment or '---' above its @package line, where Hydra stops looking. Move that line to the top."
    for key, value in (node or {}).items():
        if "@package _global_" in text and isinstance(value, str) and (CONFIGS / str(key)).is_dir():
            return f"sets '{key}: {value}' as a value. Choose an option under defaults: '- override /{key}: {value}'."
    return None
