"""Atari games with the benchmark's settings: 4 grey 84x84 frames, frame skip 4, up to 30 no-ops, unclipped rewards."""

from typing import Any

import gymnasium
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from numpy.typing import NDArray

from corl_bench.errors import UsageError, unknown_name

Frames = NDArray[np.uint8]
ALE_SEED_LIMIT = 2**31


def make_ale(game: str, num_envs: int, autoreset_mode: str = "NextStep") -> AtariVectorEnv:
    """Return ALE's vector env with the benchmark's settings. It hangs on an invalid action, so validate actions first.

    Args:
        game: ALE's ROM id.
        num_envs: The number of sub-envs.
        autoreset_mode: The value of a Gymnasium `AutoresetMode`.

    Raises:
        UsageError: `game` is unknown.
    """
    if game not in roms.get_all_rom_ids():
        raise unknown_name("game", game, roms.get_all_rom_ids())
    return AtariVectorEnv(
        game,
        num_envs,
        num_threads=1,
        autoreset_mode=autoreset_mode,
        reward_clipping=False,
        repeat_action_probability=0.0,
    )


class AtariEnv(gymnasium.Env[Frames, np.int64], gymnasium.utils.EzPickle):
    """An episode is a complete game, with all lives. Its first observation is three black frames and the screen."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, game: str = "pong", render_mode: str | None = None) -> None:
        gymnasium.utils.EzPickle.__init__(self, game, render_mode)
        self._ale = make_ale(game, 1)
        self.observation_space = self._ale.single_observation_space
        self.action_space = self._ale.single_action_space
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Frames, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._ale.reset(seed=int(self.np_random.integers(ALE_SEED_LIMIT)))
        return self._record_observation(observations), {"lives": int(info["lives"][0])}

    def step(self, action: np.int64) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise UsageError(f"The action {action!r} is not in {self.action_space}.")
        observations, rewards, terminated, truncated, info = self._ale.step(np.array([action], dtype=np.int32))
        observation, step_info = self._record_observation(observations), {"lives": int(info["lives"][0])}
        return observation, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), step_info

    def _record_observation(self, observations: Frames) -> Frames:
        self._screen = observations[0, -1].copy()
        return np.array(observations[0])

    def render(self) -> Any:
        """Return the newest observed frame as RGB, or None without a render mode."""
        return np.repeat(self._screen[..., None], 3, axis=-1) if self.render_mode else None
