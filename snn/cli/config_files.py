"""The config files that Hydra reads: what is wrong with how one was saved, whether to trust it, and what it sets."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from snn.cli.typed_yaml import TypedLoader
from snn.config.defaults import CHOICES, CONFIGS, read_yaml
from snn.config.options import OF_PYTORCH, TARGET, is_absent
from snn.config.schema import SETTINGS, flatten
from snn.errors import InputError
from snn.limits import check_nesting, check_yaml
from snn.registry import GROUPS
from snn.runs import migrate
from snn.runs.folder import CONFIG, HEADER

_GLOBAL = "_global_"


def read_file(path: Path) -> tuple[str | None, Any]:
    """Its package and its node, for the ``snn://`` source. A run's config comes with the keys that are newer."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not in UTF-8. Save it as UTF-8.") from None
    # Hydra would look only above all else. An experiment has no keys of its own, and so needs no such line.
    stated = re.search(r"^[ \t]*#\s*@package[ \t]+(\S+)", text, re.MULTILINE)
    package = stated[1] if stated else _GLOBAL if path.parent.name == "experiment" else None
    if path.is_relative_to(CONFIGS):
        return package, OmegaConf.create(read_yaml(text))
    if space := re.search(r"^[\w .+-]*:? *[\u00a0\u200b\u3000]", text, re.MULTILINE):
        line = text.count("\n", 0, space.end()) + 1
        raise InputError(f"{path} has an invisible or non-breaking space in line {line}. Retype it.")
    if path.parent.name == "experiment" and not text.strip():
        raise InputError(f"{path} is empty. Save it, or leave the experiment out.")
    node = _parsed(path, text)
    if fault := _fault(path, package, node):
        raise InputError(f"{path} {fault}")
    check_nesting(path, node, resolved=True)
    if package == _GLOBAL:  # All the keys of a group may have been commented out.
        node = {key: value for key, value in node.items() if value is not None or key not in (*GROUPS, *SETTINGS)}
    return package, OmegaConf.create(migrate.config(node) if _is_a_runs(path, text) else node)


def _parsed(path: Path, text: str) -> Any:
    try:
        check_yaml(path, text)
        node = read_yaml(text) if _is_a_runs(path, text) else yaml.load(text, TypedLoader)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            raise InputError(f"{path} has a tab in line {line + 1}, which YAML forbids. Use spaces.") from None
        problem = f"{error.context}, {error.problem}" if str(error.problem).startswith("but") else error.problem
        raise InputError(f"{path} is not valid YAML in line {line + 1}: {problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = "is not in UTF-8. Save it as UTF-8." if "\0" in text else f"is not valid YAML: {error}"
        raise InputError(f"{path} {cause}") from None
    return {} if node is None else node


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
    named |= {group for group, name in OF_PYTORCH for line in overrides if re.match(rf"{group}=.*\b{name}\b", line)}
    # Outside a group's folder, as in an experiment, it may be any group's.
    return named | {
        group for path in files for group in GROUPS if path.parent.name == group or path.parent.name not in GROUPS
    }


def misnamed(folders: Collection[Path], name: str) -> InputError | None:
    """For a config that was not found, the error that names a file whose suffix is to blame."""
    for path in (path for folder in folders for path in _config_files(folder)):
        if path.suffix != ".yaml" and path.stem.lower() == Path(name).stem.lower():
            return InputError(
                f"{path} is not found, since Hydra reads only files that end in .yaml. Rename it to {path.stem}.yaml."
            )
    return None


def files_in_use(loader: ConfigLoader, job: DictConfig, mode: RunMode) -> list[tuple[Path, str]]:
    """Each file that a composed config was made of, in order, with the dotted key at which it applies."""
    folders = []
    for source in (each for each in job.runtime.config_sources if each.path and each.provider != "hydra"):
        with suppress(ImportError):  # Hydra has warned that it is not there.
            place = resources.files(source.path.replace("/", ".")) / "." if source.schema == "pkg" else source.path
            folders.append(Path(str(place)).absolute())
    entries = loader.compute_defaults_list(job.job.config_name, [*job.overrides.hydra, *job.overrides.task], mode)
    found = [(find_file(folders, entry.config_path), entry.package) for entry in entries.defaults]
    return [(path, package) for path, package in dict.fromkeys(found) if path]


def find_file(folders: Collection[Path], name: str) -> Path | None:
    paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    return next((path for path in paths if path.is_file()), None)


def set_by_files(files: Collection[tuple[Path, str]]) -> tuple[set[str], dict[str, str]]:
    """The keys that the user's own ``files`` set, and for each group that they choose for, the built-in option."""
    keys: set[str] = set()
    chosen = {"experiment"}
    for path, package in files:
        if not path.is_relative_to(CONFIGS):
            node = _parsed(path, path.read_text("utf-8-sig"))
            entries = [group for entry in node.pop("defaults", ()) if isinstance(entry, Mapping) for group in entry]
            chosen |= {path.parent.name, *(re.split("[ /]", group)[-1] for group in entries)}
            keys |= {key for key, _ in flatten(node, f"{package}." if package else "")}
    built_in = {path.parent.name: path.stem for path, _ in files if path.parent.parent == CONFIGS}
    return keys, {group: name for group, name in built_in.items() if group in chosen and group in CHOICES}


def check_trust(path: Path) -> None:
    """A run's config may be a stranger's, and Hydra would import and run what it names."""
    if path.is_relative_to(CONFIGS):
        return
    config, text = read_file(path)[1], path.read_text("utf-8-sig")
    node: Any = OmegaConf.to_container(config) or {}
    # No run writes settings of Hydra's own, further files or a resolver.
    steers = "@package" in text or "hydra" in node or "defaults" in node or "${" in repr(node)
    targets = [value for key, value in flatten(node) if TARGET in f"{key}{value}" and not is_absent(value)]
    # Hydra takes its own launcher and sweeper from that folder unasked, though no config names it.
    if _is_a_runs(path, text) and (steers or targets or path.with_name("hydra").is_dir()):
        raise InputError(
            f"{path} is a run's config, and it or a folder hydra/ beside it names code to import and run. "
            "If you trust its author, add --trust."
        )


def _is_a_runs(path: Path, text: str) -> bool:
    if HEADER in text:
        return True
    # Saved again without its comment, it is still known by having every group spelt out, and nothing left to resolve.
    node = read_yaml(text) if path.name == CONFIG else None
    whole = isinstance(node, dict) and node.keys() >= {*GROUPS, "trainer", "sweep_dir"} - migrate.LATER_GROUPS.keys()
    return whole and "${" not in str(node["sweep_dir"])  # type: ignore[index]


def _config_files(folder: Path) -> Iterator[Path]:
    for pattern in ("*", "*/*"):
        yield from (path for path in sorted(folder.glob(pattern)) if path.suffix.lower() in (".yaml", ".yml"))


def _fault(path: Path, package: str | None, node: Any) -> str | None:
    group = path.parent.name
    if not isinstance(node, dict) or any(re.match(r"\w+:\S", str(node.get(key))) for key in (*GROUPS, *SETTINGS)):
        return "must hold lines of the form 'key: value', with a space after the colon."
    if package != _GLOBAL and str(package).strip("_*").lower() == "global":
        return f"has '@package {package}'. Write '# @package {_GLOBAL}'."
    if group in GROUPS and package == _GLOBAL and node.keys() & {"name", TARGET}:
        return f"holds the keys of {group} alone, so remove its @package line."
    if group in GROUPS and package is None and isinstance(node.get(group), dict):
        return f"has its keys under '{group}:', so it needs the first line '# @package {_GLOBAL}'."
    if not isinstance(entries := node.get("defaults", []), list):
        return "must have a list under defaults, with lines such as '- override /model: mlp'."
    entries = [entry for entry in entries if isinstance(entry, dict)]
    chosen = [str(key) for entry in entries for key in entry]
    if len(chosen) > len(entries) or len(set(chosen)) < len(chosen):
        return "must have each group once under defaults, on a line that begins with '- '."
    for key in chosen if group == "experiment" else ():
        if key in GROUPS and not path.with_name(key).is_dir():
            return f"has '- {key}:' under defaults. Write '- override /{key}:'."
    for key, value in node.items():
        if package == _GLOBAL and isinstance(value, str) and (CONFIGS / str(key)).is_dir():
            return f"sets '{key}: {value}' as a value. Choose an option under defaults: '- override /{key}: {value}'."
    return None
