"""The figures: of the whole result, of the arms beside each other, and of each run's training."""

import io
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from caft.files import atomic
from caft_experiments.report import wording
from caft_experiments.report.figures.arms import curves_figure, tradeoff_figure
from caft_experiments.report.figures.result import result_figure
from caft_experiments.report.figures.style import STYLE
from caft_experiments.report.figures.training import training_figure
from caft_experiments.report.results import Results
from caft_experiments.report.summary import Summary


def write_figures(folder: Path, summary: Summary, results: Results) -> dict[str, bytes]:
    """Write the PNG files, and give their contents: under their stems, but a run's under the run's name."""
    images = {"result": write_result_figure(folder / "result.png", summary)}
    with matplotlib.rc_context(STYLE):
        if any("correct" in arm["shipped"]["rates"] for arm in summary["arms"].values()):
            images["tradeoff"] = _save(tradeoff_figure(summary), folder / "tradeoff.png", dpi=160)
        if any(run.metrics for run in results.runs):
            images["curves"] = _save(curves_figure(results), folder / "curves.png", dpi=130)
        for run in results.sources if wording.has_many_runs(summary) else results.runs + results.sources:
            if run.metrics:
                path = folder / f"{run.arm}-seed{run.seed}.png"
                images[run.name] = _save(training_figure(run, results), path, dpi=110)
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
