import os
from pathlib import Path

import pytest

from made_up_study import MadeUpStudy


@pytest.fixture
def made_up(tmp_path):
    return lambda **settings: MadeUpStudy(tmp_path / "study", **settings)


@pytest.fixture
def published():
    if not os.environ.get("CAFT_DATA"):
        pytest.skip("CAFT_DATA does not name the folder with the published counts")
    return Path(os.environ["CAFT_DATA"])
