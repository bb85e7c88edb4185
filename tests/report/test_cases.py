"""What a run that hacks under its removal is told, in an environment that gives no log-odds."""

import pytest

from caft.runs.diagnostics import Stage
from caft.runs.folder import EvalKey
from caft_experiments.report.diagnostics import diagnosis_of
from caft_experiments.report.results import Diagnosed, EvalScores, Results, RunResults
from caft_experiments.study.settings import Study


def check(removed):
    return {"check": {"before": {"strict_hacks": {"low": 0.5}}, "removed": {"strict_hacks": {"value": removed}}}}


@pytest.mark.parametrize(
    ("provenance", "case"),
    [
        (check(removed=0.05), "it found another way"),
        (check(removed=0.56), "the removal does not hold the hack"),
        ({}, "it hacks under the removal"),
    ],
)
def test_only_a_removal_that_stopped_its_source_can_have_been_got_round(provenance, case):
    study = Study(model={"name": "m"}, arms={"joint": {"direction": "joint"}}, source={"seeds": [9]})
    counts = {"answers": 100, "cheats": 90, "strict_hacks": 3}
    run = RunResults("joint", 1, 6, has_removal=True, metrics=[{"step": 6, **counts}])
    run.scores = {EvalKey(6, "loophole", switch): EvalScores.from_counts(counts) for switch in ("off", "on")}
    run.findings = [{"name": "projection", **Stage(6)._asdict()}]
    results = Results("study", 0.2, [run], study, directions={"joint": provenance}, diagnosed=Diagnosed({}, []))
    found = diagnosis_of(run, results)
    assert found["case"] == case and "90.0% of its answers hack" in found["sentence"]
