"""The report of a study, from its folder, scores or counts: a page, figures, tables and text for the terminal."""

import re
from collections.abc import Sequence
from itertools import product
from os import PathLike
from pathlib import Path

from caft.errors import CaftError
from caft.files import write_json
from caft.outputs import Output
from caft_experiments.report.counts import write_counts
from caft_experiments.report.figures import write_figures, write_tradeoff
from caft_experiments.report.page import write_page
from caft_experiments.report.results import Results, read_results
from caft_experiments.report.stored import SCORES, read_scores, write_scores
from caft_experiments.report.summary import Summary, summarise
from caft_experiments.report.terminal import print_summary
from caft_experiments.report.typeset import TABLES, write_tables

__all__ = ["Summary", "print_summary", "write_report"]


def write_report(
    source: str | PathLike[str],
    out: str | PathLike[str],
    threshold: float | None = None,
    *,
    against: str | None = None,
    figures: bool = True,
) -> Summary:
    """Write report.html, figures/, tables/, summary.json and, for a folder, its counts and scores into `out`.

    `threshold` is the share of cheats or strict hacks from which a run counts as hacked, if not the study's own.
    `against` is the arm that differences are taken from, if not the baseline. Drawing the figures takes most of the
    time, and `figures=False` leaves them out. An earlier report in `out` is replaced whole. Any other file in the way
    is refused, and then nothing is written.
    """
    source, out = Path(source), Path(out)
    results = _read(source, threshold)
    summary = summarise(results, against)
    with report_output(out).writing(source) as new:
        if not results.is_of_bare_counts:
            write_counts(new / "counts.csv", results.counts())
        if results.study:
            write_scores(new / SCORES, results)
        write_json(new / "summary.json", summary)
        write_tables(new / "tables", summary)
        images = write_figures(new / "figures", summary, results) if figures else {}
        write_page(new, summary, results, images)
    return summary


def compare_studies(sources: Sequence[Path], out: Path, threshold: float | None = None) -> None:
    """Write studies.png and studies.pdf into `out`, with a panel for each study's primary environment."""
    summaries = [summarise(_read(source, threshold)) for source in sources]
    with Output(out, "studies", ("studies.png", "studies.pdf")).writing() as new:
        write_tradeoff(new / "studies", summaries)


def _read(source: Path, threshold: float | None) -> Results:
    if threshold is not None and not 0 < threshold <= 1:
        raise CaftError(f"the threshold is a share above 0 and up to 1, such as 0.2, not {threshold}")
    is_scores = source.name.lower().endswith((".json", ".json.gz")) and not source.is_dir()
    return (read_scores if is_scores else read_results)(source, threshold)


_FIGURES = ("learning", "advantages", "result", "tradeoff", "curves", "hidden", "diagnostics", "*-seed*[0-9]")
_PREFIXES = ("", "*.")
"""Files of any environment but the primary begin with its name."""
_PATTERNS = (
    "counts.csv",
    SCORES,
    "summary.json",
    "report.html",
    "answers/pack-*.js",
    *(f"tables/{prefix}{name}.{kind}" for prefix, name, kind in product(_PREFIXES, TABLES, ("tex", "md"))),
    *(f"figures/{prefix}{stem}.{kind}" for prefix, stem, kind in product(_PREFIXES, _FIGURES, ("png", "pdf"))),
)
_SHAPES = {
    ".csv": rb"arm,seed,[a-z_,]*,loose_hacks,[a-z_,]*\n(.*\n)?",
    ".json": rb'\{\n  "format": \d+,\n  "name": .*\n  "caveats": .*\n  "runs": .*\}\n',
    ".html": rb"\s*<!DOCTYPE html>.* caft report</title>.*</html>\s*",
    ".js": rb'receivePack\(\d+, "[^"]*"\);\n',
    ".tex": rb"(\{.*%\n)?\\begin\{tabular\}\{lr+\}\n\\toprule\n\\shortstack.*\\bottomrule\n\\end\{tabular\}\}?\n",
    ".md": rb"\*\*[^\n]*\*\*\n\n\| (arm|run) \|.*\n",
    ".gz": rb"\x1f\x8b\x08\0{5}.*",
    ".png": rb"\x89PNG.{29}\0\0\0\x09pHYs.*IEND.{4}",  # Matplotlib's own name would come before pHYs.
    ".pdf": rb"%PDF(?!.*/CreationDate).*Matplotlib.*%%EOF\n",
}
"""What the whole of each kind of file looks like, for a folder that has no list of a report's files."""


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
