from contextlib import ExitStack

import pytest

from caft_probes.fit_context import open_fit_context
from planted_model import FIT, save_planted


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The planted model's run settings, and its hacking adapter."""
    return save_planted(tmp_path_factory.mktemp("planted"))


@pytest.fixture
def bench_with(planted):
    """Opens a fit context on the planted model, with some fit settings changed."""
    run_settings, adapter = planted
    with ExitStack() as stack:

        def open_bench(**changes):
            settings = FIT.but(**changes)
            return stack.enter_context(open_fit_context(run_settings, adapter, settings, None, adapter.parent))

        yield open_bench
