import atexit
import os
import runpy
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Each process that a test starts runs this file by itself.
STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# caft notes here which Python files its user has run.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="caft-state-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module")
def model():
    from tiny import tiny_model  # torch and the hub read the variables above as they are imported.

    return tiny_model()


@pytest.fixture(scope="module")
def tokenizer():
    from tiny import byte_tokenizer

    return byte_tokenizer()


@pytest.fixture
def caft_command(capsys):
    """Runs the command line, and gives its status and all that it printed."""
    from caft_experiments.cli import main

    def run(*arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run
