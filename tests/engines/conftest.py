import atexit
import os
import signal
import sys

import psutil
import pytest
from engine_models import save_adapter_for, save_model

STATUS = pytest.StashKey[int]()


def pytest_sessionfinish(session, exitstatus):
    session.config.stash[STATUS] = int(exitstatus)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """End with the tests' status, but without finalising the interpreter, which now and then segfaults here.

    This one process has opened and closed several Ray clusters and vLLM engines. That a user's process ends cleanly is
    checked by the tests that run `caft` as a command.
    """
    if STATUS in config.stash:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(config.stash[STATUS])


@pytest.fixture(scope="session", autouse=True)
def loopback_only():
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.exit("these tests start Ray and vLLM, so they run only on loopback: use tests/engines/run.sh", 2)


@pytest.fixture(autouse=True)
def few_processes(monkeypatch):
    """Each process costs a quarter of a minute in imports. The server's test runs vLLM with all of its own."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


@pytest.fixture(autouse=True)
def default_sigterm():
    """A Ray cluster that an earlier test started leaves its own handler behind."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="session")
def qwen3_adapter(qwen3, tmp_path_factory):
    return save_adapter_for(qwen3, tmp_path_factory.mktemp("adapter"))
