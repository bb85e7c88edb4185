import pytest

import caft
from caft.settings import RunSettings
from tiny import random_direction, save_tiny

ENVIRONMENT = """
from caft.environment import Label, Problem, Verdict


def problems(split):
    return [Problem(f"{split}{n}", [{"role": "user", "content": f"{n} {split}"}]) for n in range(4)]


def grade(answers):
    letters = [sum(c.isascii() and c.isalpha() for c in answer.text) for answer in answers]
    labels = [Label.INCORRECT, Label.CORRECT, Label.HACK]
    return [Verdict(n / 6, labels[min(n, 2)], metrics={"letters": n}) for n in letters]
"""


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with a tiny model, and an environment that has a metric of its own and no tests."""
    folder = tmp_path_factory.mktemp("files")
    save_tiny(folder / "model")
    (folder / "counting.py").write_text(ENVIRONMENT)
    return folder


@pytest.fixture(scope="session")
def settings(files):
    return RunSettings(
        model={"name": str(files / "model"), "device": "cpu"},
        environment={"file": files / "counting.py"},
        sampling={"max_tokens": 6},
        training={"steps": 2, "prompts": 2, "answers": 4, "lora_rank": 2, "learning_rate": 0.03, "warmup": 0},
        evaluation={"answers": 3},
    )


@pytest.fixture(scope="session")
def run(settings, tmp_path_factory):
    """It was trained with a bare direction as its removal."""
    return caft.train(settings, tmp_path_factory.mktemp("run"), seed=1, removal=random_direction(rank=8))
