"""Whole studies: source, directions, arms over seeds, evaluation and the report."""

from typing import TYPE_CHECKING

from caft.lazy import lazy_names

if TYPE_CHECKING:
    from caft_experiments.loading import load_study
    from caft_experiments.report import write_report
    from caft_experiments.runner import run_one, run_study
    from caft_experiments.study import Study

__all__ = ["Study", "load_study", "run_one", "run_study", "write_report"]

__getattr__ = lazy_names(
    __name__, loading=["load_study"], report=["write_report"], runner=["run_one", "run_study"], study=["Study"]
)
