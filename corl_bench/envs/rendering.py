"""Off-screen rendering of a simulation."""

import os
import sys
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from corl_bench.envs.simulation import Simulation
from corl_bench.errors import CorlError, unknown_name

_IMAGE_SIZE = 480


class Camera:
    """Tracks the robot. OpenGL is not initialised until the first frame."""

    def __init__(self, simulation: Simulation, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise unknown_name("render mode", render_mode, ["rgb_array"])
        self._simulation = simulation
        self._renderer: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_renderer": None}  # An OpenGL context belongs to its process.

    def render_frame(self, env_index: int) -> NDArray[np.uint8]:
        """Return an RGB image of the sub-env `env_index`. Raises `CorlError` if there is no OpenGL backend."""
        simulation = self._simulation
        if self._renderer is None:
            _require_gl_backend()
            self._renderer = mujoco.Renderer(simulation.model, _IMAGE_SIZE, _IMAGE_SIZE)
        data = simulation.batch.get_data(env_index)
        mujoco.mj_forward(simulation.model, data)
        self._renderer.update_scene(data, camera="track")
        return np.asarray(self._renderer.render())

    def close(self) -> None:
        """Release the OpenGL context."""
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None


def _require_gl_backend() -> None:
    # Without a backend, MuJoCo raises on the first attempt and aborts the process on the second.
    is_headless = sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    if is_headless and os.environ.get("MUJOCO_GL", "").lower() not in ("egl", "osmesa"):
        raise CorlError("There is no display to render with. Start Python with MUJOCO_GL=egl or MUJOCO_GL=osmesa.")
