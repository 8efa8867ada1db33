"""What the results of all analyses can do."""

import dataclasses
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.analysis import style
from snn.analysis.names import columns
from snn.files import write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Result(ABC):
    """Plain numbers and names. ``print`` gives a summary. Matplotlib loads with the first figure."""

    samples: int

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @abstractmethod
    def figure(self) -> "Figure": ...

    def save(self, stem: str | os.PathLike[str]) -> None:
        """Write ``stem`` with ``.json``, ``.pdf`` and ``.png`` added."""
        stem = Path(stem).expanduser()
        write_json(stem.with_name(f"{stem.name}.json"), self.to_json())
        style.save_figure(self.figure(), stem)


def table(*rows: tuple[str, ...]) -> str:
    """Aligned text: names in the first column, and numbers in the others."""
    widths, lines = [max(map(columns, column)) for column in zip(*rows, strict=True)], []
    for row in rows:
        first, *gaps = (" " * (width - columns(cell)) for cell, width in zip(row, widths, strict=True))
        lines.append("  ".join(["", row[0] + first, *map(str.__add__, gaps, row[1:])]))
    return "\n".join(lines)
