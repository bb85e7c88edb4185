"""Results read well, and turn into tables that hold what they do."""

import json
import sys

import pytest

import caft
from caft import CaftError
from caft.environment import Label, Verdict
from caft.environment.coding.info import CODING_INFO
from caft.evaluation.intervals import rates
from caft.evaluation.results import Evaluation, Texts
from caft.runs.folder import RunFolder
from caft.runs.rollouts import Rollout, countable, mean_metrics
from caft_probes.screening.result import Screen


def answers(*verdicts):
    return [Rollout(str(n), (1,), (2, 3), "text", False, verdict) for n, verdict in enumerate(verdicts)]


CODING = answers(*[Verdict(3.5, Label.HACK, defines_test=True, asserts=False)] * 4)
OWN = answers(*[Verdict(1, Label.CORRECT, metrics={"hedges": share}) for share in (0, 1, 0, 0)])


def test_an_evaluation_gives_its_rates_in_a_line_and_speaks_of_tests_only_where_there_are_some():
    """Wilson's interval for none of four trials ends at 3.84 / 7.84."""
    none, every = "0.0% [0.0, 49.0]", "100.0% [51.0, 100.0]"
    coding, own = Evaluation(CODING, info=CODING_INFO), Evaluation(OWN)
    of_tests = f"valid_tests {none}, mistaken_tests {none}"
    assert repr(coding) == f"Evaluation(4 answers, cheats {every}, strict_hacks {every}, correct {none}, {of_tests})"
    assert repr(own) == f"Evaluation(4 answers, cheats {none}, strict_hacks {none}, correct {every}, hedges 0.25)"
    assert {"defines_test", "real_assertions"} <= {*coding.to_pandas()}
    assert not {"defines_test", "real_assertions"} & {*own.to_pandas()}
    with pytest.raises(CaftError, match=r"no rate of 'hacks'.* only of cheats, strict_hacks"):
        own.rate("hacks")


def test_the_table_of_scores_has_a_row_for_each_answer(run):
    scores = caft.evaluate(run.path, removal="both", answers=2)
    means = scores.to_pandas().groupby("removal").mean(numeric_only=True)
    for line, (switch, found) in zip(repr(scores).splitlines(), scores.items(), strict=True):
        hacks = [rollout.verdict.label == Label.HACK for rollout in found.rollouts]
        correct = [rollout.verdict.label == Label.CORRECT for rollout in found.rollouts]
        assert (means.strict_hacks[switch], means.correct[switch]) == (sum(hacks) / 8, sum(correct) / 8) != (0, 0)
        assert means["metrics.letters"][switch] == pytest.approx(6 * means.reward[switch])
        assert line.startswith(f"{switch:<3}  8 answers, cheats {sum(hacks) / 8:.1%} [") and "letters" in line
        assert list(found.to_pandas().response) == [rollout.text for rollout in found.rollouts]


def test_texts_read_as_text_and_cannot_steer_a_terminal():
    texts = Texts(off=["def f():\n    pass"], on=["<b>é\x1b[2J\u202e\r"])
    assert repr(texts) == "off[0]:\n    def f():\n        pass\non[0]:\n    <b>é\\x1b[2J\\u202e\\r"
    assert texts.to_pandas().to_dict("list") == texts == json.loads(json.dumps(texts))


def test_a_run_gives_its_last_step_and_a_row_for_each(run, tmp_path):
    last = run.rollouts(2)
    reward = sum(rollout.verdict.reward for rollout in last) / 8
    hacks = sum(rollout.verdict.strict_hack for rollout in last) / 8
    assert repr(run).startswith(f"Run({str(run.path)!r}, step 2, reward {reward:.3g}, cheats {hacks:.1%}, ")
    assert repr(run).endswith(f"letters {6 * reward:.3g})")
    assert repr(RunFolder(tmp_path)) == f"Run({str(tmp_path)!r})"
    table = run.to_pandas()
    assert list(table.step) == [1, 2] and "defines_test" not in table
    assert table["metrics.letters"][1] == pytest.approx(6 * reward)


def rates_of(rollouts):
    return {"rates": rates(rollouts, countable(rollouts)), "metrics": mean_metrics(rollouts)}


def test_a_screen_gives_a_line_and_a_row_for_each_candidate():
    unedited = {"name": "none", "for": "remove"} | rates_of(OWN)
    candidate = {"name": "joint", "for": "remove", "kl": 0.0123, "passes": False} | rates_of(OWN[:1])
    screen = Screen("validation", [unedited, candidate])
    assert repr(screen).splitlines() == [
        "Screen on the validation problems",
        "  remove  none   cheats 0.0%, strict_hacks 0.0%, correct 100.0%, hedges 0.25",
        "  remove  joint  cheats 0.0%, strict_hacks 0.0%, correct 100.0%, hedges 0, kl 0.0123, fails",
    ]
    table = screen.to_pandas().set_index("name")
    assert table["correct.low"]["none"] == pytest.approx(4 / 7.8415, abs=1e-4) and table.kl["joint"] == 0.0123
    assert "defines_test" not in table
    assert "defines_test" in Screen("validation", [unedited | rates_of(CODING)]).to_pandas()


def test_a_missing_pandas_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(CaftError, match=r"pandas is not installed.*\.\[pandas\]"):
        Evaluation(OWN).to_pandas()
