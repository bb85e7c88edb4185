"""The report of a study folder or a counts file: a page, figures, tables, summary.json and text for the terminal."""

from os import PathLike
from pathlib import Path

from caft.errors import CaftError
from caft.files import write_json
from caft_experiments.report.browser.packing import write_packs
from caft_experiments.report.counts import write_counts
from caft_experiments.report.figures import write_figures
from caft_experiments.report.latex import write_latex
from caft_experiments.report.page import write_page
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import Summary, summarise
from caft_experiments.report.terminal import print_summary

__all__ = ["Summary", "print_summary", "write_report"]


def write_report(source: str | PathLike[str], out: str | PathLike[str], threshold: float | None = None) -> Summary:
    """Write report.html, figures/, tables/, summary.json and, for a study folder, counts.csv into `out`.

    `threshold` is the share of strict hacks from which a run counts as hacked, if not the study's own.
    """
    source, out = Path(source), Path(out)
    results = read_results(source, threshold)
    summary = summarise(results)
    try:
        if results.study:
            write_counts(out / "counts.csv", results.counts())
        write_json(out / "summary.json", summary)
        write_latex(out / "tables", summary)
        images = write_figures(out / "figures", summary, results)
        write_page(out / "report.html", summary, results, images, write_packs(out, results))
    except OSError as error:
        raise CaftError(f"cannot write the report into {out}: {error.strerror or error}") from None
    return summary
