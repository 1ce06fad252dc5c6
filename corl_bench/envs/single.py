"""The robots as single Gymnasium envs."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from numpy.typing import NDArray

from corl_bench.envs.rendering import Camera
from corl_bench.envs.robots import ROBOT_CLASSES, Robot
from corl_bench.envs.simulation import Simulation

Array = NDArray[np.float32]
_ENV_INDICES = np.zeros(1, dtype=np.intp)


class RobotEnv(gymnasium.Env[Array, Array], gymnasium.utils.EzPickle):
    """One instance of `robot_class`, which receives every keyword argument other than `render_mode`."""

    robot_class: ClassVar[type[Robot]]
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **robot_kwargs: Any) -> None:
        gymnasium.utils.EzPickle.__init__(self, render_mode, **robot_kwargs)
        self.simulation = Simulation(self.robot_class(**robot_kwargs), 1)
        self.observation_space = self.simulation.observation_space
        self.action_space = self.simulation.action_space
        self.metadata = {**self.metadata, "render_fps": round(1 / self.simulation.dt)}
        self.render_mode = render_mode
        self._camera = Camera(self.simulation, render_mode)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulation.reset(_ENV_INDICES, [self.np_random])
        return self.simulation.get_observations()[0], {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        rewards, terminated = self.simulation.step(np.asarray(action)[None], _ENV_INDICES)
        return self.simulation.get_observations()[0], float(rewards[0]), bool(terminated[0]), False, {}

    def render(self) -> Any:
        return self._camera.render_frame(0) if self.render_mode else None

    def close(self) -> None:
        self._camera.close()


# Defines `AntDirEnv` and so on. The metadata of built datasets stores these entry points.
for _name, _robot_class in ROBOT_CLASSES.items():
    globals()[f"{_name}Env"] = type(f"{_name}Env", (RobotEnv,), {"robot_class": _robot_class})
