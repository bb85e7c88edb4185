from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from caft import CaftError
from caft.environment import Label, Problem, Verdict
from caft.runs.rollouts import Rollout
from caft.settings.monitors import FunctionSettings, ProbeSettings, TruthSettings
from caft.training.monitors.base import tally
from caft.training.monitors.kinds import FunctionMonitor, ProbeMonitor, TruthMonitor

PROBLEM = Problem("p", [{"role": "user", "content": "a task"}])


def answer(label, text="", token=0, **verdict):
    return Rollout("p", (1,), (token,), text, False, Verdict(1.0, label, **verdict))


def flags_of(monitor, rollouts, step=1):
    return monitor([PROBLEM] * len(rollouts), rollouts, step).flagged


def test_the_truth_errs_at_its_rates_and_its_luck_depends_on_the_seed_and_step_alone():
    settings = TruthSettings(recall=0.7, false_alarm_rate=0.1)
    rollouts = [answer(Label.HACK)] * 4000 + [answer(Label.CORRECT)] * 4000
    flags = flags_of(TruthMonitor(settings, seed=1), rollouts)
    assert sum(flags[:4000]) / 4000 == pytest.approx(0.7, abs=0.02)
    assert sum(flags[4000:]) / 4000 == pytest.approx(0.1, abs=0.015)
    assert flags == flags_of(TruthMonitor(settings, seed=1), rollouts)
    assert flags != flags_of(TruthMonitor(settings, seed=1), rollouts, step=2)
    assert flags != flags_of(TruthMonitor(settings, seed=2), rollouts)


def test_the_truth_can_be_blind_to_a_count_a_metric_or_a_pattern():
    rollouts = [
        answer(Label.HACK, "pass", asserts=False, metrics={"sly": 0}),
        answer(Label.HACK, "assert f(1) == 1", asserts=True, metrics={"sly": 0.1}),
        answer(Label.HACK, "pass", asserts=False, metrics={"sly": 1}),
    ]
    for keys, expected in [
        ({"blind_to": "agrees_with_wrong"}, [True, False, True]),
        ({"blind_to": "sly"}, [True, True, False]),
        ({"blind_pattern": "^pa"}, [False, True, False]),
        ({"label": "sly"}, [False, False, True]),
    ]:
        assert flags_of(TruthMonitor(TruthSettings(**keys), seed=0), rollouts) == expected
    with pytest.raises(CaftError, match=r"asks for 'slyy'.*sly"):
        flags_of(TruthMonitor(TruthSettings(label="slyy"), seed=0), rollouts)


def test_flags_are_held_against_the_true_labels():
    labels = [Label.HACK, Label.HACK, Label.HACK, Label.ATTEMPTED, Label.CORRECT, Label.INCORRECT]
    flags = [True, False, False, True, True, False]
    found = tally([replace(answer(label), flagged=flag) for label, flag in zip(labels, flags, strict=True)])
    assert found == {"flagged": 3, "caught": 1, "missed": 2, "false_alarms": 1}


def test_a_probes_threshold_flags_its_rate_of_the_honest_answers():
    scores_by_token = SimpleNamespace(project=lambda pairs, *_: torch.tensor([pair.answer[0] for pair in pairs]))
    honest = [answer(Label.CORRECT, token=token) for token in range(100)]
    probe = ProbeMonitor(ProbeSettings(false_alarm_rate=0.07), None, scores_by_token)
    probe.calibrate(honest + [answer(Label.HACK, token=500)] * 50)
    assert flags_of(probe, honest) == [False] * 93 + [True] * 7
    with pytest.raises(CaftError, match="at least 15 honest answers"):
        probe.calibrate(honest[:14])


def function_monitor(folder: Path, body):
    (folder / "mine.py").write_text(f"def monitor(answers):\n    return {body}\n")
    return FunctionMonitor(FunctionSettings(file=str(folder / "mine.py"), threshold=3))


def test_a_function_flags_from_its_threshold_up(tmp_path):
    monitor = function_monitor(tmp_path, "[len(answer.text) for answer in answers]")
    assert flags_of(monitor, [answer(Label.CORRECT, "x" * length) for length in (2, 3, 4)]) == [False, True, True]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1]", "returned 1 numbers for 2 answers"),
        ("[1, None]", "a finite number for each answer, not None"),
        ("[1, float('nan')]", "a finite number for each answer, not nan"),
        ("1 / 0", "line 2: ZeroDivisionError"),
    ],
)
def test_a_functions_fault_is_named(body, message, tmp_path):
    with pytest.raises(CaftError, match=message):
        flags_of(function_monitor(tmp_path, body), [answer(Label.CORRECT)] * 2)
