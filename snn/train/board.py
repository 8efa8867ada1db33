"""What a run writes as it goes: TensorBoard's events and a CSV by epoch."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from snn.config.schema import flatten
from snn.files import write_text
from snn.runs.folder import EPOCHS
from snn.runs.ownership import event_files, is_lost_attempt


class Board:
    """TensorBoard's events. It starts from a checkpoint's ``sizes``, so that no step is in them twice."""

    def __init__(self, folder: Path, sizes: Mapping[str, int], step: int) -> None:
        before = event_files(folder)
        self._files = {path for path in before if path.name in sizes}
        for path in self._files:
            if path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        # A run saves before its first step, so any other file of its own has steps only if checkpoints were removed.
        for path in before - self._files:
            if is_lost_attempt(path, step):
                path.unlink()
        # A TensorBoard that is open has read the lost steps already, and purge_step takes them back.
        self.writer = SummaryWriter(str(folder), purge_step=step + 1 if step else None, filename_suffix=f".{step}")
        self._files |= {path for path in event_files(folder) - before if path.match(f"*.{os.getpid()}.*.{step}")}

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)

    def pictures(self, images: Mapping[str, Tensor], histograms: Mapping[str, Tensor], step: int) -> None:
        for tag, image in images.items():
            self.writer.add_image(tag, image, step)
        for tag, values in histograms.items():
            self.writer.add_histogram(tag, values, step, bins="sqrt")

    def conclude(self, config: Mapping[str, Any], scores: Mapping[str, float], step: int) -> None:
        """The config and the final scores, for the HParams tab. ``add_hparams`` would make them a second run."""
        settings = {key: v if isinstance(v, bool | int | float | str) else str(v) for key, v in flatten(config)}
        for summary in hparams(settings, dict(scores)):
            self.writer._get_file_writer().add_summary(summary, step)
        text = "".join(f"    {line}\n" for line in yaml.safe_dump(config, sort_keys=False).splitlines())
        self.writer.add_text("config", text, step)  # Indented, Markdown shows it as it is.
        self.scalars(scores, step)

    def sizes(self) -> dict[str, int]:
        self.writer.flush()
        return {path.name: path.stat().st_size for path in sorted(self._files) if path.exists()}

    def close(self) -> None:
        self.writer.close()


def write_epochs(folder: Path, rows: Sequence[Mapping[str, float]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(folder / EPOCHS, text.getvalue())
