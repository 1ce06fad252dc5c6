"""Starts the fork servers of runs."""

import sys
from contextlib import ExitStack, closing

from corl_bench.envs import ROBOT_IDS
from corl_bench.runs.libraries import find_source_packages
from corl_bench.runs.spec import RunSpec
from corl_bench.runs.tracking import InputTracker, index_library_modules
from corl_bench.workers.forkserver import ForkServer


class ForkServerPool(ExitStack):
    """Starts one server per set of preloaded modules, on first use, and kills them all on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._servers: dict[tuple[str, ...], ForkServer] = {}

    def get_server(self, spec: RunSpec) -> ForkServer | None:
        """Return the server for the workers of `spec`, if they can be forked. A sweep's worker gets the sweep's."""
        if not spec.settings.isolate or sys.platform != "linux":
            return None
        if ForkServer.inherited:
            return ForkServer.inherited
        if (module_names := list_preloaded_modules(spec)) not in self._servers:
            server = ForkServer(module_names, f"{__name__}:{fill_tracking_caches.__name__}")
            self._servers[module_names] = self.enter_context(closing(server))
        return self._servers[module_names]


def list_preloaded_modules(spec: RunSpec) -> tuple[str, ...]:
    """Return the libraries that each of the run's workers needs."""
    module_names = ["corl_bench.runs.runner"]
    if spec.sequence[0].env_id in ROBOT_IDS:
        module_names += ["corl_bench.envs.single", "corl_bench.envs.vector"]
    if "torch" in spec.agent.fingerprint.packages and "torch" in sys.modules:
        module_names += ["torch", "torch._dynamo"]  # Optimisers and compilers import the second.
    return (*module_names, *spec.agent.preload_modules)


def fill_tracking_caches() -> None:
    """Classify and hash the loaded modules in the server, so that no worker has to."""
    index_library_modules()
    InputTracker(find_source_packages(None)).add_loaded_modules()
