"""From folders of runs to all the files of a report."""

from collections.abc import Sequence
from pathlib import Path

from snn.errors import InputError
from snn.outputs import Record, check_outputs, may_replace, remove_output, set_aside, write_output
from snn.plot.style import figure_files, save_figure
from snn.report.columns import choose_columns
from snn.report.document import Document, compose
from snn.report.figures import draw_figures
from snn.report.formats import to_csv, to_html, to_latex, to_markdown
from snn.report.groups import Sweep
from snn.report.runs import find_runs
from snn.runs.migrate import unrecorded_outputs

_KIND = "report"


def write_report(
    folders: Sequence[Path],
    baseline: Sequence[str],
    output: Path,
    *,
    column_names: Sequence[str] | None,
    rows: Sequence[Sequence[str]],
    force: bool,
    flag: str = "--force",
) -> Document:
    sweep = Sweep(find_runs(folders), rows, baseline)
    columns, plots = choose_columns(sweep, column_names), draw_figures(sweep)
    drawn = {plot: plot.figure for plot in plots if plot.figure is not None}
    undrawn = [plot for plot in plots if plot not in drawn]

    texts = [(output / f"report.{suffix}", _KIND) for suffix in ("md", "csv", "tex", "html")]
    written = [*(file for plot in drawn for file in figure_files(output / plot.stem)), *texts]
    stale = [file for plot in undrawn for file in figure_files(output / plot.stem)]  # They would pass for this one's.
    unrecorded = [] if Record(output, _KIND) else unrecorded_outputs(output, _KIND)
    earlier = [path for path, kind in (*stale, *written) if path in unrecorded and not may_replace(path, kind)]
    check_outputs(written, "Give another --output", force=force, flag=flag, allowed=earlier)

    title = f"Report on {folders[0].resolve().name}" + (f" and {len(folders) - 1} more" if folders[1:] else "")
    missed = [plot.title.lower() for plot in undrawn if plot.expected and sweep.groups]
    notes = [f"There is no figure of {name}: no finished run has the data." for name in missed]
    document = compose(title, sweep, columns, notes)
    try:
        for path in earlier:
            if not path.is_symlink():
                set_aside(path)
        for path, kind in stale:
            remove_output(path, kind)
        pngs = {plot: save_figure(figure, output / plot.stem, force=force) for plot, figure in drawn.items()}
        contents = to_markdown(document, pngs), to_csv(sweep, columns), to_latex(document), to_html(document, pngs)
        for (path, kind), text in zip(texts, contents, strict=True):
            write_output(path, text.encode(), kind, force=force)
    except OSError as error:
        raise InputError(f"Cannot write {error.filename or output}: {error.strerror}. Give another --output.") from None
    return document
