"""Datasets, splits, batches and augmentation. What is public serves a user's own ``data._target_``."""

from snn.data.arrays import from_arrays
from snn.data.augment import Augment as Augment
from snn.data.batches import Batches as Batches
from snn.data.events import from_events
from snn.data.images import from_samples
from snn.data.readers import read_from as read_from
from snn.data.sources.audio import LogMel as LogMel
from snn.registry import PARTS, discover

__all__ = ["from_arrays", "from_events", "from_samples"]

discover("snn.data.sources")

DATASETS = PARTS["data"]
"""The built-in readers, by name."""

FOUND_BY_PATH = tuple(name for name, reader in DATASETS.items() if hasattr(reader, "found_by_path"))
"""The options whose data is known by ``data.root``, and not by their name."""
