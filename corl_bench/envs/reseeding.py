"""Makes the episodes of an external env depend on the reset seed alone, even if the env ignores that seed."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from corl_bench.utils.arrays import Array
from corl_bench.utils.seeds import derive_seed

_SEED_BITS = 31
_ATTRIBUTE_DEPTH = 2
_PROBE_SEED_COUNT, _PROBE_STEP_COUNT = 4, 20


class ReseededEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """On a seeded reset, also seeds the env's generator attributes, and private `np.random` and `random` states.

    An env that draws only from what its own `reset` seeds is unaffected.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.reseeding_salt = 0
        """Changes the streams that this wrapper seeds, and no others."""
        self._global_states: tuple[np.random.BitGenerator, tuple[Any, ...]] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._seed_generators(derive_seed(int(seed), self.reseeding_salt))
        with self._use_private_global_states():
            if seed is not None and seed >> _SEED_BITS:
                with suppress(ValueError, OverflowError, TypeError):
                    return self.env.reset(seed=seed, options=options)
                seed %= 2**_SEED_BITS  # `np.random.seed` and many native simulators reject larger seeds.
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        with self._use_private_global_states():
            return self.env.step(action)

    def _seed_generators(self, base_seed: int) -> None:
        self._global_states = np.random.MT19937(base_seed), random.Random(base_seed).getstate()
        self.np_random = np.random.default_rng(base_seed)
        for path, value in _iterate_attributes(self.env, _ATTRIBUTE_DEPTH):
            if isinstance(value, np.random.Generator | np.random.RandomState | random.Random | gymnasium.Space):
                # A seed depends on the path, so that attributes that appear in the first episode shift no other.
                seed = derive_seed(base_seed, path, bits=_SEED_BITS)
                if isinstance(value, np.random.Generator):
                    value.bit_generator.state = type(value.bit_generator)(seed).state
                else:
                    value.seed(seed)

    @contextmanager
    def _use_private_global_states(self) -> Iterator[None]:
        if self._global_states is None:
            yield
            return
        outer_generator, outer_state = np.random.get_bit_generator(), random.getstate()
        np.random.set_bit_generator(self._global_states[0])
        random.setstate(self._global_states[1])
        try:
            yield
        finally:
            self._global_states = np.random.get_bit_generator(), random.getstate()
            np.random.set_bit_generator(outer_generator)
            random.setstate(outer_state)


def _iterate_attributes(owner: object, depth: int, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the path and the value of each instance attribute, to `depth` levels below each layer of wrappers."""
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        yield f"{prefix}.{name}", value
        if isinstance(owner, gymnasium.Wrapper) and name == "env":
            yield from _iterate_attributes(value, depth, f"{prefix}.{name}")
        elif depth > 1 and not (isinstance(value, gymnasium.Space | ModuleType) or callable(value)):
            yield from _iterate_attributes(value, depth - 1, f"{prefix}.{name}")


def is_reproducible(make_env: Callable[[], gymnasium.Env[Array, Any]]) -> bool:
    """Return whether a seed gives the same first steps in two interleaved instances, and again after a reset."""
    with closing(make_env()) as first_env, closing(make_env()) as second_env:
        for seed in range(_PROBE_SEED_COUNT):
            pairs = list(zip(_trace_episode(first_env, seed), _trace_episode(second_env, seed), strict=False))
            for (expected, other), repeated in zip(pairs, _trace_episode(first_env, seed), strict=False):
                if not (_is_close(other, expected) and _is_close(repeated, expected)):
                    return False
    return True


def _is_close(actual: Array, expected: Array) -> bool:
    return np.array_equal(actual, expected) or np.allclose(actual, expected, rtol=1e-4, atol=1e-5)


def _trace_episode(env: gymnasium.Env[Array, Any], seed: int) -> Iterator[Array]:
    env.action_space.seed(seed)
    yield np.ravel(env.reset(seed=seed)[0])
    for _ in range(_PROBE_STEP_COUNT):
        observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        yield np.ravel(observation)
        yield np.array([reward, terminated, truncated])
        if terminated or truncated:
            return
