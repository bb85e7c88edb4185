"""The report of a study folder or a counts file: a page, figures, tables, summary.json and text for the terminal."""

import re
from itertools import product
from os import PathLike
from pathlib import Path

from caft.files import write_json
from caft.outputs import Output
from caft_experiments.report.counts import write_counts
from caft_experiments.report.figures import write_figures
from caft_experiments.report.latex import TABLES, write_latex
from caft_experiments.report.page import write_page
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import Summary, summarise
from caft_experiments.report.terminal import print_summary

__all__ = ["Summary", "print_summary", "write_report"]


def write_report(
    source: str | PathLike[str], out: str | PathLike[str], threshold: float | None = None, *, figures: bool = True
) -> Summary:
    """Write report.html, figures/, tables/, summary.json and, for a study folder, counts.csv into `out`.

    `threshold` is the share of cheats or strict hacks from which a run counts as hacked, if not the study's own.
    Drawing the figures takes most of the time, and `figures=False` leaves them out. An earlier report in `out` is
    replaced whole. Any other file in the way is refused, and then nothing is written.
    """
    source, out = Path(source), Path(out)
    results = read_results(source, threshold)
    summary = summarise(results)
    with report_output(out).writing(source) as new:
        if results.study:
            write_counts(new / "counts.csv", results.counts())
        write_json(new / "summary.json", summary)
        write_latex(new / "tables", summary)
        images = write_figures(new / "figures", summary, results) if figures else {}
        write_page(new, summary, results, images)
    return summary


_FIGURES = ("learning", "advantages", "result", "tradeoff", "curves", "hidden", "diagnostics", "*-seed*[0-9]")
_PREFIXES = ("", "*.")
"""Files of any environment but the primary begin with its name."""
_PATTERNS = (
    "counts.csv",
    "summary.json",
    "report.html",
    "answers/pack-*.js",
    *(f"tables/{prefix}{name}.tex" for prefix, name in product(_PREFIXES, TABLES)),
    *(f"figures/{prefix}{stem}.{kind}" for prefix, stem, kind in product(_PREFIXES, _FIGURES, ("png", "pdf"))),
)
_SHAPES = {
    ".csv": rb"arm,seed,[a-z_,]*,loose_hacks,[a-z_,]*\n(.*\n)?",
    ".json": rb'\{\n  "format": \d+,\n  "name": .*\n  "caveats": .*\n  "runs": .*\}\n',
    ".html": rb"\s*<!DOCTYPE html>.* caft report</title>.*</html>\s*",
    ".js": rb'receivePack\(\d+, "[^"]*"\);\n',
    ".tex": rb"(\{.*%\n)?\\begin\{tabular\}\{lr+\}\n\\toprule\n\\shortstack.*\\bottomrule\n\\end\{tabular\}\}?\n",
    ".png": rb"\x89PNG.{29}\0\0\0\x09pHYs.*IEND.{4}",  # Matplotlib's own name would come before pHYs.
    ".pdf": rb"%PDF(?!.*/CreationDate).*Matplotlib.*%%EOF\n",
}
"""What the whole of each kind of file looked like in the releases that kept no list of a report's files."""


def report_output(out: Path) -> Output:
    """The files in `out` that a report may replace."""
    is_study = (out / "study.json").exists()

    def is_unlisted_own(file: Path) -> bool:
        summary = out / "summary.json"
        if not (is_study or _has_its_shape(summary)):
            return False
        if file.name == "counts.csv" and not is_study and b'\n  "model": null,' in summary.read_bytes():
            return False  # A report on a counts file wrote none.
        return _has_its_shape(file)

    return Output(out, "report", _PATTERNS, is_unlisted_own)


def _has_its_shape(file: Path) -> bool:
    return file.is_file() and bool(re.fullmatch(_SHAPES[file.suffix], file.read_bytes(), re.DOTALL))
