"""The examples of docs/texts.md run, with a tiny model in place of the one that they name."""

import re
import shlex
from pathlib import Path

import pytest

from caft import Direction
from caft_experiments.cli import main
from tiny import save_tiny

PAGE = Path(__file__).resolve().parents[2] / "docs" / "texts.md"


def examples(language):
    text = PAGE.read_text(encoding="utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", text, flags=re.MULTILINE | re.DOTALL))


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    save_tiny(tmp_path / "model")
    monkeypatch.chdir(tmp_path)


def test_the_python_examples_run():
    exec(examples("python"), left := {})
    assert "".join(left["projection"].tokens) == "How was it?\n>I love this film."
    assert left["control"].blocks == [2, 3] and not left["control"].provenance["warnings"]


def test_the_commands_run():
    Path("pairs.jsonl").write_text(examples("json"), encoding="utf-8")
    for line in examples("sh").splitlines():
        main(shlex.split(line)[1:])
    methods = {file.stem: Direction.load(file).provenance["method"] for file in Path().glob("*.safetensors")}
    assert methods == {"mood": "mean-diff", "pca": "pca", "control": "random"}
