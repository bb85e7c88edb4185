import shutil

import pytest

from caft.environment import EnvironmentSettings, load_environment
from caft_experiments import run_study
from caft_experiments.runner.smoke import teach_tiny_model
from hedging_study import EXAMPLE, STUDY


@pytest.fixture(scope="session")
def study_file(tmp_path_factory):
    """A whole study in the example environment, which is not about code."""
    folder = tmp_path_factory.mktemp("hedging")
    problems = load_environment(EnvironmentSettings(file=EXAMPLE)).problems("train")
    teach_tiny_model(folder / "model", problems, ["odd", "even", "odd or even", "even or odd"])
    (folder / "hedging.toml").write_text(STUDY.format(example=EXAMPLE))
    return folder / "hedging.toml"


@pytest.fixture(scope="session")
def unbroken(study_file):
    run_study(study_file, study_file.parent / "unbroken")
    return study_file.parent / "unbroken"


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "study")
