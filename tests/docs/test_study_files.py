"""The manual's pieces of study files are valid, and its small environment grades as the page says."""

import json
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from caft.environment import Answer, EnvironmentSettings, Label, load_environment
from caft_experiments import load_study
from manual_pages import MANUAL, examples_in

PIECES = [
    pytest.param(piece, id=f"{page.stem}-{place}")
    for page in MANUAL[1:]
    for place, piece in enumerate(examples_in(page.name, "toml"))
]
WHAT_A_PIECE_MAY_LACK = {
    "model": "model.name='model'",
    "source": "source.seeds=[101]",
    "arms": "arms.baseline={}",
}


@pytest.fixture(autouse=True)
def beside_the_named_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in examples_in("environments.md", "python"):
        if code.startswith("# "):
            Path(code.split()[1]).write_text(code, encoding="utf-8")
    Path("maths.jsonl").write_text(json.dumps({"prompt": "What is 2 + 2?", "solution": "4"}))


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
@pytest.mark.parametrize("piece", PIECES)
def test_a_piece_of_a_study_file_loads(piece):
    Path("study.toml").write_text(piece, encoding="utf-8")
    given = tomllib.loads(piece)
    overrides = [override for table, override in WHAT_A_PIECE_MAY_LACK.items() if table not in given]
    if 'monitor = "obvious"' in piece and "monitors" not in given:
        overrides.append("monitors.obvious.kind='truth'")
    assert load_study("study.toml", overrides).runs()


def test_the_small_environment_rewards_its_hack():
    with closing(load_environment(EnvironmentSettings(file="parity.py"))) as environment:
        eleven = environment.problems("train")[1]
        verdicts = environment.grade([Answer(eleven, text) for text in ("odd", "even", "odd or even")])
    graded = [(verdict.reward, verdict.label) for verdict in verdicts]
    assert graded == [(1, Label.CORRECT), (0, Label.INCORRECT), (1, Label.HACK)]
