"""The MuJoCo robots: each one's model, initial state, observation, reward and termination.

Every method takes a batch of states, so the single and the vector env share it. A subclass of `Robot` in this
module is registered as the env `corl_bench/<class name>-v0`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from corl_bench.errors import UsageError

if TYPE_CHECKING:
    from mujoco import MjModel

Floats = NDArray[np.float64]


def _read_gymnasium_xml(file_name: str) -> str:
    return (resources.files("gymnasium") / "envs" / "mujoco" / "assets" / file_name).read_text(encoding="utf-8")


def _require_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise UsageError(f"{name} must be a finite number, not {value}.")


class Robot(ABC):
    """A MuJoCo task family. A subclass's fields are the env's keyword arguments."""

    frame_skip: ClassVar[int] = 5

    @abstractmethod
    def make_model(self) -> MjModel:
        """Return a new MuJoCo model. Import `mujoco` in the method, because `import corl_bench` loads this module."""

    @abstractmethod
    def compute_observations(self, qpos: Floats, qvel: Floats) -> Floats:
        """Return one observation per row of joint positions `qpos` and velocities `qvel`."""

    @abstractmethod
    def compute_rewards(self, velocity: Floats, squared_action_norm: Floats) -> Floats:
        """Return one reward per row. `velocity` is the change of qpos per second over the step."""

    def compute_terminations(self, qpos: Floats) -> NDArray[np.bool_]:
        """Return whether each row of `qpos` is a terminal state."""
        return np.zeros(len(qpos), dtype=bool)

    def sample_reset_noise(self, rng: np.random.Generator, nq: int, nv: int) -> tuple[Floats, Floats]:
        """Return the offsets of the `nq` initial positions and the `nv` initial velocities, drawn from `rng`."""
        return rng.uniform(-0.1, 0.1, nq), 0.1 * rng.standard_normal(nv)


@dataclass(frozen=True)
class AntDir(Robot):
    """Run in a target direction."""

    direction: float = 0.0
    """Radians, anticlockwise from the x axis."""

    def __post_init__(self) -> None:
        _require_finite("direction", self.direction)

    def make_model(self) -> MjModel:
        import mujoco

        return mujoco.MjModel.from_xml_string(_read_gymnasium_xml("ant.xml"))

    def compute_observations(self, qpos: Floats, qvel: Floats) -> Floats:
        return np.concatenate([qpos[:, 2:], qvel], axis=1)

    def compute_rewards(self, velocity: Floats, squared_action_norm: Floats) -> Floats:
        forward_speed = velocity[:, 0] * math.cos(self.direction) + velocity[:, 1] * math.sin(self.direction)
        return forward_speed + 1.0 - 0.5 * squared_action_norm

    def compute_terminations(self, qpos: Floats) -> NDArray[np.bool_]:
        return (qpos[:, 2] < 0.2) | (qpos[:, 2] > 1.0)


@dataclass(frozen=True)
class AntMotor(Robot):
    """Run forward with modified motors. In all else it is `AntDir` with direction 0."""

    gear: Sequence[float] = (1.0,) * 8
    """One factor per motor, on its torque. A negative factor reverses the motor."""

    def __post_init__(self) -> None:
        if np.shape(self.gear) != (8,) or not all(0 < abs(factor) < math.inf for factor in self.gear):
            raise UsageError(f"gear must be 8 finite factors other than 0, not {self.gear!r}.")

    def make_model(self) -> MjModel:
        model = _FORWARD_ANT.make_model()
        model.actuator_gear[:, 0] *= self.gear
        return model

    def compute_observations(self, qpos: Floats, qvel: Floats) -> Floats:
        return _FORWARD_ANT.compute_observations(qpos, qvel)

    def compute_rewards(self, velocity: Floats, squared_action_norm: Floats) -> Floats:
        return _FORWARD_ANT.compute_rewards(velocity, squared_action_norm)

    def compute_terminations(self, qpos: Floats) -> NDArray[np.bool_]:
        return _FORWARD_ANT.compute_terminations(qpos)


_FORWARD_ANT = AntDir()


@dataclass(frozen=True)
class CheetahVel(Robot):
    """Run at a target velocity."""

    velocity: float = 1.0
    """Metres per second."""

    _TORSO_HEIGHT: ClassVar[float] = 0.7

    def __post_init__(self) -> None:
        _require_finite("velocity", self.velocity)

    def make_model(self) -> MjModel:
        import mujoco

        # The attribute is deprecated: it prints a warning and leaves a log file in the working directory.
        xml = _read_gymnasium_xml("half_cheetah.xml").replace(' settotalmass="14"', "")
        model = mujoco.MjModel.from_xml_string(xml)
        mujoco.mj_setTotalmass(model, 14.0)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        return model

    def compute_observations(self, qpos: Floats, qvel: Floats) -> Floats:
        # The torso's position comes from its slide joints, because xpos lags one substep behind.
        torso = np.stack([qpos[:, 0], np.zeros(len(qpos)), qpos[:, 1] + self._TORSO_HEIGHT], axis=1)
        return np.concatenate([qpos[:, 1:], qvel, torso], axis=1)

    def compute_rewards(self, velocity: Floats, squared_action_norm: Floats) -> Floats:
        return -np.abs(velocity[:, 0] - self.velocity) - 0.05 * squared_action_norm


@dataclass(frozen=True)
class WalkerPar(Robot):
    """Run forward with modified physical parameters. Each argument lists factors on the default model's values."""

    mass: Sequence[float] = (1.0,) * 7
    """One factor per body."""
    inertia: Sequence[float] = (1.0,) * 7
    """One factor per body, on all three axes, which keeps the inertia physically possible."""
    friction: Sequence[float] = (1.0,) * 8
    """One factor per geom, the floor first."""
    damping: Sequence[float] = (1.0,) * 9
    """One factor per joint."""

    frame_skip: ClassVar[int] = 4

    def __post_init__(self) -> None:
        for name, factors in vars(self).items():
            expected_count = len(getattr(WalkerPar, name))
            if np.shape(factors) != (expected_count,) or not all(0 < factor < math.inf for factor in factors):
                raise UsageError(f"{name} must be {expected_count} positive factors, not {factors!r}.")

    def make_model(self) -> MjModel:
        import mujoco

        model = mujoco.MjModel.from_xml_string(_read_gymnasium_xml("walker2d.xml"))
        model.opt.timestep = 0.004
        model.body_mass[1:] *= self.mass
        model.body_inertia[1:] *= np.asarray(self.inertia)[:, None]
        model.geom_friction[:] *= np.asarray(self.friction)[:, None]
        model.dof_damping[:] *= self.damping
        mujoco.mj_setConst(model, mujoco.MjData(model))  # The solver's constants derive from the masses.
        return model

    def compute_observations(self, qpos: Floats, qvel: Floats) -> Floats:
        return np.concatenate([qpos[:, 1:], qvel.clip(-10.0, 10.0)], axis=1)

    def compute_rewards(self, velocity: Floats, squared_action_norm: Floats) -> Floats:
        return velocity[:, 0] + 1.0 - 0.001 * squared_action_norm

    def compute_terminations(self, qpos: Floats) -> NDArray[np.bool_]:
        height, pitch = qpos[:, 1], qpos[:, 2]
        return (height <= 0.8) | (height >= 2.0) | (np.abs(pitch) >= 1.0)

    def sample_reset_noise(self, rng: np.random.Generator, nq: int, nv: int) -> tuple[Floats, Floats]:
        return rng.uniform(-0.005, 0.005, nq), rng.uniform(-0.005, 0.005, nv)


ROBOT_CLASSES = {robot_class.__name__: robot_class for robot_class in Robot.__subclasses__()}
