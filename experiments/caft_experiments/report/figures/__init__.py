"""The figures: of the whole result, of the arms beside each other, and of each run's training."""

import io
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from caft.files import atomic
from caft_experiments.report import wording
from caft_experiments.report.figures.arms import curves_figure, tradeoff_figure
from caft_experiments.report.figures.diagnostics import diagnostics_figure, hidden_figure
from caft_experiments.report.figures.result import result_figure
from caft_experiments.report.figures.style import STYLE
from caft_experiments.report.figures.training import training_figure
from caft_experiments.report.results import Results
from caft_experiments.report.summary import Summary


def write_figures(folder: Path, summary: Summary, results: Results) -> dict[str, bytes]:
    """Write each as PNG and PDF, and give the PNG's contents: under its stem, but a run's under the run's name."""
    images = {}

    def save(figure: Figure | None, stem: str, dpi: int, name: str = "") -> None:
        if figure:
            images[name or stem] = _save(figure, folder / f"{stem}.png", dpi)
            figure.set_layout_engine("none")  # It has been laid out already, and that is most of the work.
            with atomic(folder / f"{stem}.pdf") as scratch:
                figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})

    with matplotlib.rc_context(STYLE):
        save(result_figure(summary), "result", dpi=160)
        if any("correct" in arm["shipped"]["rates"] for arm in summary["arms"].values()):
            save(tradeoff_figure(summary), "tradeoff", dpi=160)
        if any(run.metrics for run in results.runs):
            save(curves_figure(results), "curves", dpi=130)
        save(hidden_figure(results), "hidden", dpi=130)
        save(diagnostics_figure(results), "diagnostics", dpi=130)
        for run in results.sources if wording.has_many_runs(summary) else results.runs + results.sources:
            if run.metrics:
                save(training_figure(run, results), f"{run.arm}-seed{run.seed}", dpi=110, name=run.name)
    return images


def write_result_figure(path: Path, summary: Summary) -> bytes:
    with matplotlib.rc_context(STYLE):
        return _save(result_figure(summary), path, dpi=160)


def _save(figure: Figure, path: Path, dpi: int) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    with atomic(path) as scratch:
        scratch.write_bytes(image.getvalue())
    return image.getvalue()
