from contextlib import closing

import pytest

from corl_bench.workers.forkserver import ForkServer


@pytest.fixture(scope="session")
def fork_server(_test_environment):
    with pytest.MonkeyPatch.context() as patch:  # As in a Dask worker.
        patch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
        patch.setenv("PYTHONHASHSEED", "6640")
        fork_server = ForkServer(["corl_bench.runs.jobs", "colorsys"])
    with closing(fork_server):
        yield fork_server
