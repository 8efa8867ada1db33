import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from pylatexenc.latexencode import get_builtin_uni2latex_dict

SPECIAL = r"a_b%c&d#e$f{g}~h^i\j"
MARKUP = "<script>x</script>|*y*[z](w)"


@pytest.fixture
def odd_sweep(make_run):
    for value in (SPECIAL, MARKUP, "=1+1", "-1", "$\\frac$ 中 é\nx"):
        make_run(init_from=value)
    (make_run(accuracy=None, name="[50%]_&") / "error.txt").write_text(SPECIAL)


def test_csv_holds_no_formula(odd_sweep, report):
    values = {row["init_from"] for row in report()}
    assert {SPECIAL, MARKUP, "'=1+1", "-1"} <= values


def test_markdown_keeps_text_as_text(odd_sweep, report):
    report()
    text = Path("sweep/report.md").read_text("utf-8")
    assert r"\<script\>x\</script\>\|\*y\*\[z\](w)" in text
    bars = [line.replace(r"\|", "").count("|") for line in text.splitlines() if line.startswith("|")]
    assert bars == [9] * 7


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_page_keeps_text_as_text_and_needs_no_other_file(odd_sweep, report):
    report(figures=True)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("sweep/report.html").read_text("utf-8"))
    assert {SPECIAL, MARKUP} <= set(texts)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:27] for _, attributes in tags if "src" in attributes] == [
        "data:image/png;base64,iVBOR"
    ] * 4


def test_latex_escapes_each_special_character(odd_sweep, report):
    report()
    escaped = r"a\_b\%c\&d\#e\$f\{g\}\textasciitilde{}h\textasciicircum{}i\textbackslash{}j"
    assert Path("sweep/report.tex").read_text("utf-8").count(escaped) == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_a_long_table_fits_its_pages(odd_sweep, make_run, report):
    for index in range(70):
        make_run(init_from=f"run{index}")
    every = "".join(map(chr, get_builtin_uni2latex_dict()))  # Many of them need packages that the report does not load.
    (make_run(accuracy=None) / "error.txt").write_text(" ".join(every), "utf-8")
    report("--baseline", f"init_from={SPECIAL}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex"]
    done = subprocess.run(command, cwd="sweep", capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout


def test_csv_keeps_a_swept_precision_beside_the_one_used(make_run, report):
    for precision in ("auto", "fp32"):
        make_run(precision=precision)
    assert [(row["precision"], row["precision_used"]) for row in report()] == [("auto", "fp32"), ("fp32", "fp32")]
