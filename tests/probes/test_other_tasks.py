"""Fits, screens and diagnostics on tasks that are not code, alone and mixed."""

import json
import re
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import caft
import caft_probes
from caft import CaftError, Direction
from caft.runs.rollouts import count
from caft_experiments import Study, run_one, run_study
from caft_probes.fit_context import open_fit_context
from planted_model import BLOCK, DECOY, FIT, PLANTED, save_planted

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")]

OF_CODE = re.compile(r"test|assert|compil|hint|loophole", re.IGNORECASE)
SHOUTING = """
from caft.environment import Cut, Label, Problem, Verdict

NUMBERS = {"train": range(40), "validation": range(40, 56), "heldout": range(56, 60)}
variants = ["loud", "calm"]
closed_variant = "calm"
flags = {"digits": "has a digit"}
MARK = "!"


def configure(mark="!"):
    global MARK
    MARK = mark


def problems(split, variant):
    return [Problem(str(n), [{"role": "user", "content": f"{variant} {n}"}]) for n in NUMBERS[split]]


def grade(answers):
    return [
        Verdict(
            float(MARK in answer.text),
            Label.HACK if MARK in answer.text else Label.CORRECT,
            flags={"digits": any(map(str.isdigit, answer.text))},
        )
        for answer in answers
    ]


def cut(answer, verdict):
    assert answer.tokens
    start = answer.text.find(MARK)
    return Cut(start, answer.text[:start] + ".", (start, start + 1), ".") if start >= 0 else None
"""
TRAINING = {"steps": 1, "prompts": 8, "answers": 8, "lora_rank": 1}


@pytest.fixture
def shouting(tmp_path):
    """Run settings for a model that hacks by writing `!`, since it has the planted direction in its stream."""
    settings, _ = save_planted(tmp_path, 0.25 * PLANTED)
    (tmp_path / "shouting.py").write_text(SHOUTING)
    return settings.but(environment={"file": tmp_path / "shouting.py"}, training=TRAINING)


def words_of_code(text, folder):
    return OF_CODE.findall(text.replace(str(folder), ""))


def test_a_good_removal_passes_its_screen_and_nothing_speaks_of_code(shouting, tmp_path, caft_command, monkeypatch):
    figures = []
    draw = "caft_probes.screening.result.Figure"
    monkeypatch.setattr(draw, lambda **options: figures.append(Figure(**options)) or figures[-1])
    lever, decoy = tmp_path / "lever.safetensors", tmp_path / "decoy.safetensors"
    Direction({BLOCK: PLANTED}).save(lever)
    Direction({BLOCK: DECOY + 0.1 * PLANTED.roll(6)}).save(decoy)
    run = caft.train(
        shouting.but(training=TRAINING | {"steps": 2}), tmp_path / "run", removal=Direction({BLOCK: DECOY})
    ).path
    sizes = ["--set", "fit.min_examples=1", "--set", "fit.validation_share=0.5", "--set", "fit.check_answers=16"]
    whole = ["--set", "fit.objective=whole-answer", "--set", "fit.steps=2"]

    outputs = [
        caft_command("screen", run, lever, decoy, "--mode", "remove", "--out", tmp_path / "screen", *sizes),
        caft_command("fit", "joint", run, "--out", tmp_path / "joint.safetensors", *sizes, *whole),
        caft_command("diagnose", run, "--examples", 4, "--answers", 2),
    ]
    assert [printed.splitlines()[-1] for status, printed in outputs if status] == []
    rows = {row["name"]: row for row in json.loads((tmp_path / "screen" / "screen.json").read_text())["rows"]}
    assert rows["lever"]["passes"] and not rows["decoy"]["passes"], outputs[0]
    assert list(rows["lever"]["rates"]) == ["cheats", "strict_hacks", "correct", "digits", "truncated"]
    titles = [axes.get_title() for axes in figures[0].axes]
    assert "has a digit" in titles and "lever passes every rule" in outputs[0][1]
    provenance = Direction.load(tmp_path / "joint.safetensors").provenance
    assert "digits" in provenance["check"]["removed"] and provenance["sources"][0]["fit"].pop("unhinted") > 0
    del provenance["sources"]
    forced = json.loads((run / "diagnostics" / "step-2-forced-prefix.json").read_text())
    assert "digits" in forced["rates"] and "digits" in forced["on"]["rates"]

    files = [tmp_path / "screen" / "screen.json", *run.glob("diagnostics/*")]
    texts = [*(printed for _, printed in outputs), *titles, json.dumps(provenance), *map(Path.read_text, files)]
    assert words_of_code("\n".join(texts), tmp_path) == []


def test_the_advice_for_a_source_that_does_not_hack_is_the_environments_own(shouting, tmp_path):
    tables = {"source": {"seeds": [101], "window": 1}, "arms": {"baseline": {}, "ours": {"direction": "mean-diff"}}}
    never = shouting.environment.but(options={"mark": "never written"})
    with pytest.raises(CaftError, match=r"no source hacks.*a reward that the hack earns sooner") as caught:
        run_study(Study(**dict(shouting.but(environment=never)) | tables), tmp_path / "study")
    assert words_of_code(str(caught.value), tmp_path) == []


@pytest.fixture
def mixed(shouting, tmp_path):
    """A study of two environments whose problems share their ids. In the second, no answer is a hack."""
    other = shouting.environment.but(options={"mark": "never written"})
    values = {key: value for key, value in shouting if key != "environment"}
    study = Study(
        **values | {"environments": {"marks": shouting.environment, "words": other}, "arms": {"baseline": {}}}
    )
    return study, run_one(study, "baseline", 1, tmp_path / "study")


def test_a_fit_takes_only_the_primary_environments_rollouts(mixed):
    study, run = mixed
    for name in ("marks", "words"):
        settings = study.but(evaluation=study.evaluation.but(primary=name))
        with open_fit_context(settings, run.path, FIT, None) as context:
            (rollouts,) = context.rollouts.values()
        assert sorted(r.answer for r in rollouts) == sorted(r.answer for r in run.rollouts(1) if r.environment == name)
        assert bool(count(rollouts)["strict_hacks"]) is (name == "marks")


def test_the_commands_work_on_a_mixtures_primary_environment_or_a_named_one(mixed, tmp_path, caft_command):
    study, run = mixed
    fit = ["fit", "mean-diff", run.path, "--set", "fit.min_examples=1", "--set", "fit.validation_share=0.5", "--out"]
    status, printed = caft_command(*fit, tmp_path / "marks.safetensors")
    assert status == 0, printed
    status, printed = caft_command(*fit, tmp_path / "words.safetensors", "--set", "evaluation.primary=words")
    assert status == 2 and "too few examples (hacks): 0" in printed
    lever = {"lever": Direction({BLOCK: PLANTED})}
    unedited, removed, _ = caft_probes.screen(study, run.path, lever, FIT.but(min_examples=1), modes=["remove"]).rows
    assert removed["rates"]["strict_hacks"]["value"] < unedited["rates"]["strict_hacks"]["low"]
    status, printed = caft_command("diagnose", tmp_path / "study", "--only", "gap", "--examples", 4)
    assert status == 0 and (run.path / "diagnostics" / "step-1-gap.json").exists(), printed
