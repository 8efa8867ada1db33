"""From folders of runs to all the files of a report."""

from collections.abc import Sequence
from pathlib import Path

from snn.errors import InputError
from snn.outputs import Record, check_outputs, may_replace, remove_output, set_aside, write_output
from snn.plot.style import figure_files, save_figure
from snn.report.columns import choose_columns
from snn.report.document import Document, compose
from snn.report.figures import draw_figures, read_curves
from snn.report.formats import to_csv, to_html, to_latex, to_markdown
from snn.report.groups import find_baseline, group_runs, name_rows
from snn.report.runs import find_runs
from snn.runs.migrate import unrecorded_outputs

_KIND = "report"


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

    texts = [(output / f"report.{suffix}", _KIND) for suffix in ("md", "csv", "tex", "html")]
    written = [*(file for plot in drawn for file in figure_files(output / plot.stem)), *texts]
    stale = [file for plot in undrawn for file in figure_files(output / plot.stem)]  # They would pass for this one's.
    unrecorded = [] if Record(output, _KIND) else unrecorded_outputs(output, _KIND)
    earlier = [path for path, kind in (*stale, *written) if path in unrecorded and not may_replace(path, kind)]
    check_outputs(written, "Give another --output", force=force, flag=flag, allowed=earlier)

    missed = [plot.title.lower() for plot in undrawn if plot.expected]
    notes = [f"There is no figure of {name}: no finished run has the data." for name in missed]
    document = compose(title, sweep, baseline, columns, [*unread, *notes] if sweep.groups else [])
    try:
        for path in earlier:
            if not path.is_symlink():
                set_aside(path)
        for path, kind in stale:
            remove_output(path, kind)
        plots = {plot: save_figure(figure, output / plot.stem, force=force) for plot, figure in drawn.items()}
        markdown, csv = to_markdown(document, list(plots)), to_csv(sweep, baseline, columns)
        for (path, kind), text in zip(
            texts, (markdown, csv, to_latex(document), to_html(document, plots)), strict=True
        ):
            write_output(path, text.encode(), kind, force=force)
    except OSError as error:
        raise InputError(f"Cannot write the report to {output}: {error.strerror}. Give another --output.") from None
    return document
