"""A report for the terminal, and as Markdown, HTML, LaTeX and CSV. Each format escapes what users wrote."""

import base64
import csv
import html
import io
import re
from collections.abc import Callable, Iterable, Mapping

from pylatexenc import latexencode
from tabulate import tabulate

from snn.config.schema import spell
from snn.plot.style import printable
from snn.report.columns import Columns
from snn.report.document import Document, Table
from snn.report.figures import Plot
from snn.report.groups import Estimate, Group, Sweep, implied, label
from snn.report.runs import CONDITIONS, COSTS, FINISHED, RESOURCES
from snn.tasks.base import score_keys

# An underscore inside a word is no markup. The last two would make a link of an address.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def to_terminal(document: Document) -> str:
    blocks = [printable(document.summary)]
    for table in document.tables:
        blocks.append("\n".join([table.title, _tabulated(table, "plain", printable), printable(table.caption)]))
    for heading, items in document.lists.items():
        blocks.append("\n".join([heading, *(f"  {printable(item)}" for item in items)]))
    return "\n\n".join(blocks)


def to_markdown(document: Document, plots: Iterable[Plot]) -> str:
    blocks = [f"# {_markdown(document.title)}", _markdown(document.summary)]
    for table in document.tables:
        blocks += [f"## {table.title}", _tabulated(table, "pipe", _markdown), _markdown(table.caption)]
    for heading, items in document.lists.items():
        blocks += [f"## {heading}", "\n".join(f"- {_markdown(item)}" for item in items)]
    for plot in plots:
        blocks += [f"## {plot.title}", f"![{plot.title}]({plot.stem}.png)", _markdown(plot.caption)]
    return "\n\n".join(blocks) + "\n"


def _markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _tabulated(table: Table, style: str, escape: Callable[[str], str], text: str | None = "left") -> str:
    """``text`` is the alignment of all but the numbers."""
    header, *rows = zip(*(map(escape, (column.name, *column.cells)) for column in table.columns), strict=True)
    sides = ["right" if column.numeric else text for column in table.columns]
    if style == "plain":  # As a row, the header gets no margin.
        header, rows = (), [header, *rows]
    return tabulate(rows, header, style, colalign=sides, disable_numparse=True)


_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 84em; margin: 2em auto;
  padding: 0 1em; }
h1 { font-size: 1.5em; }
h2 { font-size: 1.15em; margin-top: 1.8em; }
h1, p, li { overflow-wrap: anywhere; }
p, ul { max-width: 60em; }
div { overflow-x: auto; }
table { border-collapse: collapse; border-block: 2px solid; font-size: 0.9em; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3em 0.7em; text-align: left; }
th { border-bottom: 1px solid; vertical-align: bottom; }
td[style] { white-space: nowrap; }
tbody tr:nth-child(even) { background: #f4f4f4; }
.caption { color: #555; font-size: 0.9em; }
img { width: 100%; max-width: 56em; }
</style>"""


def to_html(document: Document, plots: Mapping[Plot, bytes]) -> str:
    """Each plot comes with its PNG."""
    parts = [_HEAD, _tag("title", document.title), _tag("h1", document.title), _tag("p", document.summary)]
    for table in document.tables:
        cells = _tabulated(table, "html", printable, None)  # It escapes them.
        parts += [_tag("h2", table.title), f"<div>{cells}</div>", _tag("p", table.caption, "caption")]
    for heading, items in document.lists.items():
        parts += [_tag("h2", heading), "<ul>", *(_tag("li", item) for item in items), "</ul>"]
    for plot, png in plots.items():
        data = base64.b64encode(png).decode()
        image = f'<img alt="{plot.title}" src="data:image/png;base64,{data}">'
        parts += [_tag("h2", plot.title), image, _tag("p", plot.caption, "caption")]
    return "\n".join([*parts, "</html>\n"])


def _tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{html.escape(printable(text))}</{name}>"


_ROWS = 28  # A tabular cannot break across pages.
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[a4paper,landscape,margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\pagestyle{empty}
\setlength{\parindent}{0pt}
\begin{document}
\raggedright"""
_SHRINK = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
# Of pylatexenc's table, these need no other package or font: Latin, Greek, punctuation and some mathematics.
_DRAWN = re.compile(
    "[ -\u0148\u014a-\u017f\u0391-\u03c9\u2013-\u2026\u2190-\u2193\u2212\u221e\u2248\u2260\u2264\u2265]"
)
_MACROS = {
    **{
        point: re.sub(r"^\\ensuremath\{(.*)\}$", r"$\1$", macro)
        for point, macro in latexencode.get_builtin_uni2latex_dict().items()
        if _DRAWN.match(chr(point))
    },
    # At a row's start, these would belong to the last \\.
    **{ord(character): f"{{{character}}}" for character in "[]*"},
    # LaTeX would make these into other marks.
    ord("|"): r"\textbar",
    ord("`"): r"\textasciigrave",
    ord("'"): r"\textquotesingle",
    ord('"'): r"\textquotedbl",
    ord("\N{MULTIPLICATION SIGN}"): r"$\times$",
}
_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _MACROS)],
    replacement_latex_protection="braces-after-macro",
    unknown_char_policy=lambda character: f"U+{ord(character):04X} ",
    unknown_char_warning=False,
)


def to_latex(document: Document) -> str:
    blocks = [_PREAMBLE, rf"\section*{{{_prose(document.title)}}}", _prose(document.summary)]
    for table in document.tables:
        blocks.append(rf"\subsection*{{{table.title}}}")
        blocks += [_tabular(table, start) for start in range(0, len(table.columns[0].cells), _ROWS)]
        blocks.append(_prose(table.caption))
    for heading, items in document.lists.items():
        lines = [r"\begin{itemize}", *(rf"\item {_prose(item)}" for item in items), r"\end{itemize}"]
        blocks += [rf"\subsection*{{{heading}}}", "\n".join(lines)]
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _tabular(table: Table, start: int) -> str:
    columns = []
    for column in table.columns:
        cells = [_latex(cell) for cell in column.cells[start : start + _ROWS]]
        columns.append([_latex(column.name), *(re.sub("[-+]", r"$\g<0>$", c) if column.numeric else c for c in cells)])
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    begin = rf"\begin{{tabular}}{{{''.join('r' if column.numeric else 'l' for column in table.columns)}}}"
    lines = [_SHRINK, begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}\par\medskip"]
    return "\n".join(lines)


def _prose(text: str) -> str:
    """A long path may break after its separators."""
    return re.sub(r"(?<=[/+])", r"\\allowbreak{}", _latex(text))


def _latex(text: str) -> str:
    """Two hyphens or commas in a row would join into a dash or a quotation mark."""
    return re.sub(r"([-,])(?=\1)", r"\1{}", _ENCODER.unicode_to_latex(printable(text)))


Row = dict[str, str | float | None]


def to_csv(sweep: Sweep, columns: Columns) -> str:
    rows = [_group(group, sweep, columns) for group in sweep.groups]
    if columns.chosen or sweep.named:
        brought = implied([group.settings for group in sweep.groups], [*sweep.keys, *columns.keys])
        keys = dict.fromkeys(key for values in brought.values() for key in values)
        for group, named in zip(sweep.groups, rows, strict=True):
            named["other_settings"] = label(group.settings, keys)
    for run in sweep.left_out:
        row: Row = {"status": run.status, "seeds": run.seed, "folder": str(run.folder), "reason": run.reason}
        row |= {} if run.fold is None else {"folds": run.fold}
        rows.append(row | {key: run.settings.get(key) for key in sweep.keys})
    last = ["folder", "reason"]
    names = [*dict.fromkeys(["group", "status", *(name for row in rows for name in row if name not in last)]), *last]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _group(group: Group, sweep: Sweep, columns: Columns) -> Row:
    usual = [*score_keys(sweep.metrics), *COSTS, *(key for key in RESOURCES if key in columns.keys)]
    keys, measured = (columns.keys, list(columns.quantities)) if columns.chosen else (usual, usual)
    row: Row = {"group": group.number, "status": FINISHED}
    row |= {"name": group.name} if sweep.named else {}
    row |= {key: group.settings.get(key) for key in sweep.keys if key not in columns.keys}
    row |= {"n": group.n, "seeds": " ".join(group.seeds)}
    row |= {"folds": " ".join(group.folds)} if group.folds else {}
    for key in keys:
        if key in measured:
            value = Estimate(group.values(key))
            row |= {f"{key}_mean": value.mean, f"{key}_std": value.std, f"{key}_n": value.n}
        else:
            row.setdefault(key, group.settings.get(key))
    row |= {f"{key}_used" if key in row else key: " ".join(group.conditions(key)) for key in CONDITIONS}
    row |= {"flags": group.flags, "best": spell(group in sweep.best)}
    if base := sweep.counterparts.get(group):
        row["baseline_group"] = base.number
        for key in measured:
            value = group.minus(base, key)
            low, high = value.interval or (None, None)
            parts = {"diff": value.mean, "diff_low": low, "diff_high": high, "diff_n": value.n}
            row |= {f"{key}_{name}": part for name, part in parts.items()}
    return row


def _inert(cell: str | float | None) -> str | float | None:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+(e[-+]\d+)?", cell)
    return ("'" if formula else "") + printable(cell)
