"""From folders of runs to all the files of a report."""

from collections.abc import Sequence
from pathlib import Path

from snn.errors import InputError
from snn.outputs import begins, check_outputs, may_replace, write_output
from snn.plot.style import figure_files, save_figure
from snn.report.columns import choose_columns
from snn.report.document import Document, compose
from snn.report.figures import draw_figures, read_curves
from snn.report.formats import to_csv, to_html, to_latex, to_markdown
from snn.report.groups import find_baseline, group_runs, name_rows
from snn.report.runs import find_runs

_SUMMARY = r"[\d,]+ finished runs? in "
# How each file begins, in every release.
_KINDS = {
    "report.md": begins(rf"# Report on .*\n\n{_SUMMARY}"),
    "report.csv": begins(r"group,status,(.*,)?folder,reason\n"),
    "report.tex": begins(rf"\\documentclass.*\n(\\.*\n)*\n\\section\*\{{Report on .*\n\n{_SUMMARY}"),
    "report.html": begins(rf"(?s)<!DOCTYPE html>\n.*<h1>Report on [^<]*</h1>\n<p>{_SUMMARY}"),
}


def write_report(
    folders: Sequence[Path],
    baseline_arguments: Sequence[str],
    output: Path,
    *,
    column_names: Sequence[str] | None,
    rows: Sequence[Sequence[str]],
    force: bool,
    flag: str = "--force",
) -> Document:
    sweep = name_rows(group_runs(find_runs(folders)), rows)
    columns = choose_columns(sweep, column_names)
    baseline = find_baseline(sweep, baseline_arguments)
    curves, unread = read_curves(sweep.groups)
    title = f"Report on {folders[0].resolve().name}" + (f" and {len(folders) - 1} more" if folders[1:] else "")
    figures = draw_figures(sweep, curves)
    drawn = {plot: figure for plot, figure in figures.items() if figure is not None}
    undrawn = [plot for plot in figures if plot not in drawn]

    texts = [(output / name, kind) for name, kind in _KINDS.items()]
    earlier = any(path.is_file() and may_replace(path, kind) for path, kind in texts)
    files = {plot: figure_files(output / plot.stem, accompanied=earlier) for plot in figures}
    check_outputs(
        [*texts, *(file for plot in drawn for file in files[plot])], "Give another --output", force=force, flag=flag
    )
    # An earlier report's figure would pass for this one's.
    stale = [path for plot in undrawn for path, kind in files[plot] if may_replace(path, kind, through=False)]

    missed = [plot.title.lower() for plot in undrawn if plot.expected]
    notes = [f"There is no figure of {name}: no finished run has the data." for name in missed]
    document = compose(title, sweep, baseline, columns, [*unread, *notes] if sweep.groups else [])
    try:
        for path in stale:
            path.unlink(missing_ok=True)
        plots = {plot: save_figure(figure, output / plot.stem) for plot, figure in drawn.items()}
        write_output(output / "report.md", to_markdown(document, list(plots)).encode())
        write_output(output / "report.csv", to_csv(sweep, baseline, columns).encode())
        write_output(output / "report.tex", to_latex(document).encode())
        write_output(output / "report.html", to_html(document, plots).encode())
    except OSError as error:
        raise InputError(f"Cannot write the report to {output}: {error.strerror}. Give another --output.") from None
    return document
