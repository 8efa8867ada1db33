"""A run's saved config, given to Hydra. It may be a stranger's, and Hydra would import and run what it names."""

from pathlib import Path

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from snn.cli import config_files
from snn.config.options import TARGET
from snn.config.parts import DEFAULT_OPTIONS
from snn.errors import InputError
from snn.registry import PARTS
from snn.runs.folder import CONFIG, HEADER


class FileConfigSource(config_files.FileConfigSource):
    """Sees every file that Hydra reads, by whichever flag, group or defaults list it came to it."""

    def load_config(self, config_path: str) -> ConfigResult:
        result, path = super().load_config(config_path), self.file(config_path)
        # Hydra takes its own launcher and sweeper from this folder unasked, though no config names it.
        if (_names_code(result) or path.with_name("hydra").is_dir()) and _is_a_runs(path):
            raise InputError(
                f"{path} is a run's config, and it or a folder hydra/ beside it names code to import and run. "
                "If you trust its author, add --trust."
            )
        return result


def _names_code(result: ConfigResult) -> bool:
    """By ``_target_``, or by what no run writes: settings of Hydra's own, further files, or a resolver."""
    node = OmegaConf.to_container(result.config)
    steers = result.header.get("package") or any(key in (node or ()) for key in ("hydra", "defaults"))
    return bool(steers) or any(sign in repr(node) for sign in (TARGET, "${"))


def _is_a_runs(path: Path) -> bool:
    text = path.read_text("utf-8-sig")
    if HEADER in text:
        return True
    # Saved again without its comment, it is still known by having every group spelt out, and nothing left to resolve.
    node = yaml.safe_load(text) if path.name == CONFIG else None
    whole = isinstance(node, dict) and node.keys() >= {*PARTS, "trainer", "sweep_dir"} - DEFAULT_OPTIONS.keys()
    return whole and "${" not in str(node["sweep_dir"])  # type: ignore[index]
