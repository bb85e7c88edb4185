"""`caft report`."""

from pathlib import Path


def report(source: Path, /, *, out: Path | None = None, threshold: float | None = None) -> None:
    """Write report.html, its figures and summary.json for a study, finished or not.

    Parameters
    ----------
    source
        A study folder, or a CSV file of counts.
    out
        The folder to write into. By default the study folder, or ./report for a CSV file.
    threshold
        The share of strict hacks from which a run counts as hacked. By default the study's, or 0.2 for a CSV file.
    """
    from rich.console import Console

    from caft.text import printable
    from caft_experiments.report import print_summary, write_report

    out = out or (source if source.is_dir() else Path("report"))
    print_summary(write_report(source, out, threshold), Console())
    print(printable(f"\nWrote {out / 'report.html'}"))
