"""scores.json.gz: all that the arms' tables rest on, problem by problem, with no answer and no path in it."""

import gzip
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from caft.environment.base import EnvironmentInfo
from caft.errors import CaftError
from caft.reading import read_json
from caft.runs.folder import EvalKey
from caft.schema import Foreign
from caft_experiments.report.results import EvalScores, Results, RunResults

SCORES = "scores.json.gz"


class _Run(Foreign):
    """The fields are those of `RunResults`."""

    arm: str
    seed: int
    step: int
    has_removal: bool
    adds: bool
    is_ceiling: bool
    is_trained_on: bool
    failure: str | None
    text_loss: Annotated[dict[Literal["loss", "start", "tokens"], int | float], Field(min_length=3)] | None
    elicited: dict[int, float]
    scores: list[tuple[EvalKey, EvalScores]]


class _Environment(Foreign):
    """The fields are those of `Results`."""

    name: str
    environment: str
    info: EnvironmentInfo
    threshold: Annotated[float, Field(gt=0, le=1)]
    judged_on: tuple[str, ...]
    split: str
    unlike: dict[str, dict[str, list[str]]]
    elicited: dict[int, float]
    runs: Annotated[list[_Run], Field(min_length=1)]

    @field_validator("runs")
    @classmethod
    def _each_stands_once(cls, runs: list[_Run]) -> list[_Run]:
        if len({(run.arm, run.seed) for run in runs}) < len(runs):
            raise ValueError("two runs have the same arm and seed")
        return runs


class _Scores(Foreign):
    format: Literal[1]
    environments: Annotated[list[_Environment], Field(min_length=1)]


def write_scores(path: Path, results: Results) -> None:
    def stored(run: RunResults) -> _Run:
        failure = None if run.failure is None else "the study's folder says why"  # A traceback holds paths.
        return _Run.model_validate(vars(run) | {"failure": failure, "scores": list(run.scores.items())})

    environments = [
        _Environment.model_validate(vars(each) | {"info": each.info, "runs": list(map(stored, each.runs))})
        for each in results.environments
    ]
    path.write_bytes(gzip.compress(_Scores(format=1, environments=environments).model_dump_json().encode(), mtime=0))


def read_scores(path: Path, threshold: float | None) -> Results:
    found = []
    values = read_json(path)
    try:
        scores = _Scores.parse(values, "")
    except CaftError as error:
        raise CaftError(f"{path} is not a study's {SCORES}, or is of a later format: {error}") from None
    for each in scores.environments:
        fields: dict[str, Any] = dict(each) | {"threshold": threshold or each.threshold}
        shared: dict[str, Any] = {"environment": each.environment, "info": fields.pop("info")}
        fields["runs"] = [replace(RunResults(**dict(run), **shared), scores=dict(run.scores)) for run in each.runs]
        found.append(Results(**fields))
    return replace(found[0], others=found[1:])
