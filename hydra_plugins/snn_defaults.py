"""The source ``snn://FOLDER`` of Hydra's configs. With no folder it has the ``registered_`` entries of ``snn``'s files:
the defaults that its code declares.

Hydra loads its plugins in every program, so ``snn`` is imported only once a config asks for it.
"""

import builtins
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf


class SnnSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("snn", "snn://")


class SnnConfigs(ConfigSource):
    """Unlike Hydra's source of files, it finds ``@package`` wherever it stands, and names a file's faults."""

    @staticmethod
    def scheme() -> str:
        return "snn"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return bool(self.path) and Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        if not self.path:
            return _registered(config_path) is not None
        file = self._file(config_path)  # Where the file system ignores case, optimizer=SGD is still not sgd.
        return file.is_file() and file.name in (other.name for other in file.parent.iterdir())

    def load_config(self, config_path: str) -> ConfigResult:
        if not self.path:
            node = OmegaConf.create(_registered(config_path))
            return ConfigResult(self.provider, self.full_path(), node, {"package": "_global_"})
        from snn.cli.config_files import read_file

        package, node = read_file(self._file(config_path))
        return ConfigResult(self.provider, self.full_path(), node, {"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        names: builtins.list[str] = []
        for path in Path(self.path, config_path).iterdir() if self.is_group(config_path) else ():
            self._list_add_result(names, str(Path(config_path, path.name)), path.name, results_filter)
        return sorted(set(names))

    def _file(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))


def _registered(name: str) -> dict[str, Any] | None:
    if not name.startswith("registered_"):
        return None
    from snn.config.defaults import registered

    return registered(name)
