"""The report of a study folder or a counts file: a page, figures, tables, summary.json and text for the terminal."""

from os import PathLike
from pathlib import Path

from caft.files import write_json
from caft_experiments.report.browser.packing import write_packs
from caft_experiments.report.counts import write_counts
from caft_experiments.report.figures import write_figures
from caft_experiments.report.files import report_output
from caft_experiments.report.latex import write_latex
from caft_experiments.report.page import write_page
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import Summary, summarise
from caft_experiments.report.terminal import print_summary

__all__ = ["Summary", "print_summary", "write_report"]


def write_report(source: str | PathLike[str], out: str | PathLike[str], threshold: float | None = None) -> Summary:
    """Write report.html, figures/, tables/, summary.json and, for a study folder, counts.csv into `out`.

    `threshold` is the share of strict hacks from which a run counts as hacked, if not the study's own. An earlier
    report there is replaced whole. Any other file in the way is refused, and then nothing is written.
    """
    source, out = Path(source), Path(out)
    results = read_results(source, threshold)
    summary = summarise(results)
    with report_output(out).writing(source) as new:
        if results.study:
            write_counts(new / "counts.csv", results.counts())
        write_json(new / "summary.json", summary)
        write_latex(new / "tables", summary)
        images = write_figures(new / "figures", summary, results)
        write_page(new / "report.html", summary, results, images, write_packs(new, results))
    return summary
