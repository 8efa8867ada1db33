"""The look that all of ``snn``'s figures share, and users' names in them. Build a figure inside ``paper_style``.

Matplotlib is imported where it is used, here and in each analysis, so that ``import snn`` does not wait for it.
"""

import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.outputs import write_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe and Ito's colours, without the yellow that is too pale for a line, ordered so that neighbours differ in grey.
_COLOURS = ("#0072B2", "#E69F00", "#000000", "#56B4E9", "#D55E00", "#009E73", "#CC79A7")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
_LINES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))

DARK: dict[str, Any] = {"color": _COLOURS[0]}
LIGHT: dict[str, Any] = {"color": _COLOURS[1], "hatch": "////", "edgecolor": "white", "linewidth": 0}
REFERENCE: dict[str, Any] = {"color": "0.45", "linestyle": ":", "linewidth": 1}

_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 3,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "image.cmap": "viridis",
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # Publishers refuse matplotlib's default, Type 3.
}


@contextmanager
def paper_style() -> Iterator[None]:
    """Settings for the figures made inside, whatever the user's own are.

    Text is never read as mathematics, so give a log axis a plain formatter: the default one writes ``$10^{2}$``.
    """
    import matplotlib.style

    with matplotlib.style.context(["default", _SETTINGS]):
        yield


def series_style(index: int) -> dict[str, Any]:
    """Keywords for ``Axes.plot``. The three cycles have coprime lengths, so the first 280 series all differ."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _LINES[index % len(_LINES)],
    }


def new_figure(width: float, height: float) -> "Figure":
    """In inches. Pyplot does not know of it, so it opens no window and needs no closing."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height))


def integer_ticks(axis: "Axis", most: Any = "auto") -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def step_axis(axes: "Axes", steps: int) -> None:
    """Time steps along the x axis, counted from 1."""
    axes.set(xlabel="Time step", xlim=(0.5, steps + 0.5))
    integer_ticks(axes.xaxis)


def name_rows(axes: "Axes", names: Sequence[str]) -> None:
    """Names down the y axis, the first at the top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


def legend_below(axes: "Axes", columns: int = 2) -> None:
    """At a fixed distance under the axis label, where it covers no data whatever the panel's height."""
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.2, ncols=columns, handlelength=2.2)


def figure_files(stem: Path) -> list[tuple[Path, str]]:
    """What ``save_figure`` writes, with its kind."""
    return [(stem.with_name(f"{stem.name}.{suffix}"), "figure") for suffix in ("pdf", "png")]


def save_figure(figure: "Figure", stem: Path, *, force: bool = False) -> bytes:
    """Write ``stem`` with ``.pdf`` and with ``.png`` added. Returns the PNG."""
    with paper_style():  # Ticks are made when the figure is drawn.
        for path, kind in figure_files(stem):
            undated = {"CreationDate": None} if path.suffix == ".pdf" else None
            figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:], metadata=undated)
            write_output(path, buffer.getvalue(), kind, force=force)
    return buffer.getvalue()


def printable(name: str) -> str:
    r"""``name`` with escapes for control characters, and for a file name's bytes that are no UTF-8: ``caf\xe9``."""
    kept = {char for char in name if char.isprintable() or unicodedata.category(char) == "Zs"}  # any kind of space
    return "".join(char if char in kept else ascii(char)[1:-1].replace(r"\udc", r"\x") for char in name)


def fonts_for(names: Iterable[str]) -> tuple[list[str], set[str]]:
    """The installed font families that draw ``names``, the default first, and the characters that none of them has."""
    from matplotlib import font_manager, rcParams

    def characters(family: str) -> set[str]:
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        return set(map(chr, font_manager.get_font(path).get_charmap()))

    families = list(rcParams["font.family"])
    missing = set("".join(names)) - characters(families[0])
    regular = {font.name for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight == 400}
    for family in sorted(regular):
        # A last-resort font has every character, as a box.
        if missing and not family.replace(" ", "").lstrip(".").startswith("LastResort"):
            found = missing & characters(family)
            families += [family] if found else []
            missing -= found
    return families, missing
