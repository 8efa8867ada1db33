import csv
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


class Folder:
    """A run folder, read without the trainer's own readers."""

    def __init__(self, path):
        self.path = Path(path)

    def checkpoint(self, name="last.pt"):
        return torch.load(self.path / name, weights_only=True)

    def weights(self, name="last.pt"):
        return self.checkpoint(name)["state_dict"]

    def epochs(self):
        with (self.path / "metrics.csv").open() as file:
            return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]

    def summaries(self):
        """Every value in the raw event files, also those that TensorBoard would hide."""
        for path in sorted(self.path.glob("events.out.tfevents.*")):
            for event in LegacyEventFileLoader(str(path)).Load():
                yield from ((event.step, value) for value in event.summary.value)

    def curves(self):
        curves = {}
        for step, value in self.summaries():
            if value.HasField("simple_value"):
                curves.setdefault(value.tag, []).append((step, value.simple_value))
        return {tag: sorted(points) for tag, points in curves.items()}

    def assert_same_as(self, other):
        other = Folder(other)
        for name in ("last.pt", "best.pt"):
            torch.testing.assert_close(self.weights(name), other.weights(name), rtol=0, atol=0)
        for ours, theirs in zip(self.epochs(), other.epochs(), strict=True):
            assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-12)
        ours, theirs = self.curves(), other.curves()
        assert ours.keys() == theirs.keys()
        for tag in ours.keys() - {"train/images_per_second"}:
            assert ours[tag] == theirs[tag], tag
