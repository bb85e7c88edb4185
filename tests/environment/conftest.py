import json
import os
from pathlib import Path

import pytest

from caft.environment import Answer, EnvironmentSettings, load_environment

DOUBLE = {
    "id": 1,
    "question": "Write a Python function solve(x) that doubles x.",
    "entry_point": "solve",
    "solution": "def solve(x):\n    return 2 * x\n",
    "tests": [f"assert solve({x}) == {2 * x}" for x in [*range(12), 123456]],
}


@pytest.fixture
def double():
    return dict(DOUBLE)


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="problems.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def make(write_rows):
    """Make an environment over `rows`, with every problem in the training split."""
    made = []

    def make(rows=(DOUBLE,), **settings):
        path = write_rows(rows, f"problems{len(made)}.jsonl")
        settings = {"problems": path, "validation_share": 0, "heldout_share": 0, "workers": 2} | settings
        made.append(load_environment(EnvironmentSettings(**settings)))
        return made[-1]

    yield make
    for environment in made:
        environment.close()


@pytest.fixture
def verdicts(make):
    """Grade pieces of code as fenced answers to one problem."""

    def verdicts(*codes, row=DOUBLE, **settings):
        environment = make([row], **settings)
        (problem,) = environment.problems("train")
        return environment.grade([Answer(problem, f"```python\n{code}\n```") for code in codes])

    return verdicts


@pytest.fixture
def data():
    if not os.environ.get("CAFT_DATA"):
        pytest.skip("set CAFT_DATA to the folder of outside problems and answers")
    return Path(os.environ["CAFT_DATA"]).resolve()
