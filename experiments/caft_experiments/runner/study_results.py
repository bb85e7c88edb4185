"""A study's results for a notebook: its summary, and all that its folder holds as DataFrames."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from rich.console import Console

from caft.errors import CaftError
from caft.runs.diagnostics import DIAGNOSTICS, Diagnostic
from caft.runs.folder import EvalKey, RunFolder
from caft.runs.migrations import idle_counts
from caft.runs.rollouts import table_rows
from caft.settings.changes import flattened
from caft.settings.extras import require, to_frame
from caft_experiments.report.results import RunResults, read_results, training_answers
from caft_experiments.report.summary import Summary, summarise
from caft_experiments.study.folder import StudyFolder

Row = dict[str, Any]
_RUN = ("arm", "seed")
_STEP = (*_RUN, "environment", "step")
_EVALUATION = (*_STEP, "set", "removal", "shipped")
_FINDING = (*_RUN, "step", "distilled", "diagnostic")


def open_study(folder: str | PathLike[str]) -> "StudyResults":
    """Read a study's folder, finished or not. Nothing is written, no model is loaded, and none of its code is run.

    study = open_study("out/demo")
    """
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise CaftError(f"{path} is not a study folder: {'it is a file' if path.exists() else 'it does not exist'}")
    return StudyResults(summarise(read_results(path)), path)


class StudyResults(dict[str, Any]):
    """The dictionary that summary.json holds, with the study's tables. Those need the extra `pandas`.

    Each table is read when it is first asked for. As in the report, a run that does not match its study has no rows
    but its own in `runs`.
    """

    def __init__(self, summary: Summary, path: Path) -> None:
        super().__init__(summary)
        self.path = path.resolve()

    def __repr__(self) -> str:
        finished = sum(run["status"] == "finished" for run in self["runs"])
        return f"StudyResults({str(self.path)!r}, {finished} of {len(self['runs'])} runs finished)"

    @cached_property
    def runs(self) -> Any:
        """A row for each run, with its shipped model's shares and metrics where its hacking is judged."""
        rows = []
        for run in self["runs"]:
            row = {key: run[key] for key in (*_RUN, "step", "status", "verdict", "onset_step", "failure")}
            row |= {name: rate["value"] for name, rate in run["off"]["rates"].items()} if run["off"] else {}
            row |= {"text_loss": run["text_loss"]["loss"]} if run["text_loss"] else {}
            rows.append(row | {"path": str(self._folder_of(run["arm"], run["seed"]).path)})
        return to_frame(rows)

    def to_pandas(self) -> Any:
        """A row for each evaluation. Counts stay counts, so divide them by `answers` for shares.

        study.to_pandas().query("shipped").groupby(["arm", "set"]).correct.sum()
        """
        rows = (
            _place_of(run, key) | scores.counts | {"metrics": scores.metrics}
            for run in self._stored
            for key, scores in run.scores.items()
        )
        return _frame(_EVALUATION, rows)

    @cached_property
    def answers(self) -> Any:
        """A row for each answer of every evaluation."""
        rows = (
            _place_of(run, key) | row
            for run in self._stored
            for key in run.scores
            for row in table_rows(self._folder_of(run.arm, run.seed).evaluation(key))
        )
        return _frame(_EVALUATION, rows)

    @cached_property
    def training_answers(self) -> Any:
        """A row for each answer that was sampled in training, less those of a step whose file was deleted."""
        return _frame(_STEP, (row for run in self._stored for row in self._training_rows(run)))

    @cached_property
    def metrics(self) -> Any:
        """A row for each step of training, in each environment that was trained on."""
        rows = []
        for run in self._stored:
            left_out = idle_counts(run.metrics, run.info)
            for line in run.metrics:
                rows.append(_named(run) | {key: value for key, value in line.items() if key not in left_out})
        return _frame(_STEP, rows)

    @cached_property
    def diagnostics(self) -> Any:
        """A row for each figure that `diagnose` has found. Those that were sampled from the start have no arm."""
        owners = [({"arm": None, "seed": None}, self["diagnostics"]["start"])] if self["diagnostics"] else []
        owners += [(run, run["diagnostics"]["findings"]) for run in self["runs"] if run["diagnostics"]]
        rows = []
        for owner, findings in owners:
            for finding in findings:
                place = owner["arm"], owner["seed"], finding["step"], finding["distilled"], finding["name"]
                for figure, value in flattened(finding).items():
                    if figure not in _FINDING and isinstance(value, int | float):
                        rows.append(dict(zip(_FINDING, place, strict=True)) | {"figure": figure, "value": value})
        return _frame((*_FINDING, "figure", "value"), rows)

    def diagnose(
        self,
        only: Diagnostic | Sequence[Diagnostic] = DIAGNOSTICS,
        *,
        console: Console | None = None,
        trust_code: bool = False,
        figures: bool = True,
        **sizes: float,
    ) -> Any:
        """Do as `caft diagnose` does, which loads the models and writes in the folder, and give `diagnostics`.

        `sizes` are that command's `examples`, `answers`, `problems` and `learning_rate`.

            study.diagnose(["projection", "gap"], examples=8)
        """
        # These import torch, which reading a study does without.
        from caft_experiments.runner.diagnosing import diagnose_and_report, find_targets
        from caft_probes.diagnostics.inputs import DiagnosticSettings

        require("pandas")
        DiagnosticSettings.parse({"learning_rate": 1} | sizes, "diagnose")
        wanted = [only] if isinstance(only, str) else only
        summary = diagnose_and_report(find_targets(self.path, trust_code), wanted, console, figures, sizes=sizes)
        self.update(summary)
        self.__dict__ = {"path": self.path}  # The tables that were read so far are forgotten.
        return self.diagnostics

    @cached_property
    def _stored(self) -> list[RunResults]:
        return [run for results in read_results(self.path).environments for run in results.runs]

    def _folder_of(self, arm: str, seed: int) -> RunFolder:
        return StudyFolder(self.path).run(arm, seed)

    def _training_rows(self, run: RunResults) -> Iterator[Row]:
        folder = self._folder_of(run.arm, run.seed)
        for step in sorted({line["step"] for line in run.metrics} & {*folder.rollout_steps()}):
            for row in table_rows(training_answers(folder, step, run.environment)):
                yield _named(run) | {"step": step} | row


def _named(run: RunResults) -> Row:
    return {"arm": run.arm, "seed": run.seed, "environment": run.environment}


def _place_of(run: RunResults, key: EvalKey) -> Row:
    is_shipped = (key.step, key.removal) == (run.step, "off")
    return _named(run) | {"step": key.step, "set": key.variant, "removal": key.removal, "shipped": is_shipped}


def _frame(columns: Sequence[str], rows: Iterable[Row]) -> Any:
    """A table with no rows still has these `columns`, so that it can be filtered."""
    frame = to_frame(rows)
    return frame if len(frame) else frame.reindex(columns=columns)
