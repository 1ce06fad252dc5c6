"""Derives the seeds of a run, and seeds the generators that an agent draws from when it does not use `Task.seed`."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np

from corl_bench.utils.seeds import derive_seed

_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "torch": lambda torch, seed: torch.manual_seed(seed),
    "tensorflow": lambda tensorflow, seed: tensorflow.random.set_seed(seed),
}


def derive_task_seed(run_seed: int, task_index: int | Any, seed_label: str) -> int:
    """Return the `Task.seed` of one call of the agent, which `seed_label` names. `task_index` is `Task.index`."""
    return derive_seed(run_seed, task_index, seed_label, bits=31)


def derive_episode_seeds(run_seed: int, task_index: int, episode_count: int) -> list[int]:
    """Return a task's reset seeds. They are the same at each evaluation, so a change of score is a change of policy."""
    return [derive_seed(run_seed, task_index, "episode", index) for index in range(episode_count)]


class GlobalSeeder:
    """Seeds the libraries that are imported now, and, as an import finder, those that are imported later."""

    def __init__(self) -> None:
        self.entropy = random.Random()
        """Replaces the operating system's entropy in `np.random.default_rng()` and `Space.sample()`."""
        self._seed = 0

    def seed_generators(self, seed: int) -> None:
        """Seed every global generator with `seed`, which must be below 2**32."""
        self._seed = seed
        self.entropy.seed(derive_seed(seed, "entropy"))
        random.seed(seed)
        np.random.seed(seed)
        for name, seed_library in _SEEDERS.items():
            if name in sys.modules:
                seed_library(sys.modules[name], seed)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _SEEDERS else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                _SEEDERS[name](module, self._seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the global generators of `random`, NumPy and PyTorch when the block ends."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            device_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
            stack.enter_context(torch.random.fork_rng(range(device_count)))
        yield


@contextmanager
def seed_global_generators(run_seed: int) -> Iterator[GlobalSeeder]:
    """Install a `GlobalSeeder`. It starts from a seed that is the same in every worker of the run, for import time."""
    seeder, entropy_source = GlobalSeeder(), vars(np.random.bit_generator)
    system_entropy, entropy_source["randbits"] = entropy_source["randbits"], seeder.entropy.getrandbits
    sys.meta_path.insert(0, seeder)
    try:
        seeder.seed_generators(derive_seed(run_seed, "import", bits=31))
        yield seeder
    finally:
        sys.meta_path.remove(seeder)
        entropy_source["randbits"] = system_entropy
