"""Lets Hydra find the ``registered_`` entries of ``snn``'s config files: the defaults that its code declares.

Hydra loads its plugins in every program, so ``snn`` is imported only once a config asks for such an entry.
"""

from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf


class SnnSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("snn", "snn://")


class SnnDefaults(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "snn"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def is_config(self, config_path: str) -> bool:
        return _find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        return ConfigResult(self.provider, "snn://", OmegaConf.create(_find(config_path)), {"package": "_global_"})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


def _find(name: str) -> dict[str, Any] | None:
    if not name.startswith("registered_"):
        return None
    from snn.config.registered import registered

    return registered(name)
