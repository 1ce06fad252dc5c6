import os
import pickle
import pkgutil
import subprocess
import sys
from ctypes.util import find_library

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from corl_bench import CorlError, SimulationError, UsageError, make_sequence

TASKS = [make_sequence(name)[1] for name in ("ant-dir", "cheetah-vel", "walker-par")]
parametrize_robots = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)


@parametrize_robots
@pytest.mark.filterwarnings("ignore:.*infinity")
def test_robot_env_passes_gymnasium_check_env(task):
    check_env(task.make_env().unwrapped, skip_render_check=True)


@pytest.mark.parametrize("robot_name", ["AntDir", "CheetahVel", "WalkerPar"])
def test_entry_points_stored_in_datasets_resolve_to_picklable_classes(robot_name):
    spec = gymnasium.spec(f"corl_bench/{robot_name}-v0")
    assert spec.entry_point == f"corl_bench.envs.single:{robot_name}Env"
    assert spec.vector_entry_point == f"corl_bench.envs.vector:{robot_name}VectorEnv"
    for env_class in map(pkgutil.resolve_name, (spec.entry_point, spec.vector_entry_point)):
        assert env_class.robot_class.__name__ == robot_name
        assert pickle.loads(pickle.dumps(env_class)) is env_class


@parametrize_robots
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_env_with_autoreset_equals_sync_vector_env(task, mode):
    options = {"max_episode_steps": 25, **task.env_kwargs}
    vector_env = gymnasium.make_vec(task.env_id, 3, autoreset_mode=mode, **options)
    sync_env = gymnasium.make_vec(task.env_id, 3, "sync", {"autoreset_mode": mode}, **options)
    np.testing.assert_array_equal(vector_env.reset(seed=5)[0], sync_env.reset(seed=5)[0])
    rng, episode_count = np.random.default_rng(0), 0
    for _ in range(80):
        actions = rng.uniform(-1, 1, vector_env.action_space.shape)
        *actual_step, actual_info = vector_env.step(actions)
        *expected_step, expected_info = sync_env.step(actions)
        for actual, expected in zip(actual_step, expected_step, strict=True):
            np.testing.assert_array_equal(actual, expected)
        np.testing.assert_equal(list(actual_info.get("final_obs", [])), list(expected_info.get("final_obs", [])))
        episode_count += (actual_step[2] | actual_step[3]).sum()
    assert episode_count >= 9


def test_vector_env_without_autoreset_skips_finished_sub_env():
    env = gymnasium.make_vec(TASKS[1].env_id, 2, autoreset_mode="Disabled", max_episode_steps=1)
    env.reset(seed=0)
    final_observations = env.step(np.ones((2, 6)))[0]
    env.reset(options={"reset_mask": np.array([False, True])})
    observations, rewards, _, truncated, _ = env.step(np.ones((2, 6)))
    np.testing.assert_array_equal(observations[0], final_observations[0])
    assert rewards[0] == 0 != rewards[1]
    assert truncated.tolist() == [False, True]


def step_in_lockstep(env, reference_env, step_count):
    """Step both envs from one state with the same actions. Yield the action, both results and the velocity."""
    env.reset(seed=0)
    reference_env.reset(seed=0)
    simulation = env.unwrapped.simulation
    reference_env.set_state(simulation.qpos[0], simulation.qvel[0])
    rng = np.random.default_rng(0)
    for _ in range(step_count):
        action, previous_qpos = (
            rng.uniform(-1, 1, env.action_space.shape).astype(np.float32),
            reference_env.data.qpos.copy(),
        )
        yield (
            action,
            env.step(action),
            reference_env.step(action),
            (reference_env.data.qpos - previous_qpos) / reference_env.dt,
        )


def test_ant_step_matches_gymnasium_with_direction_reward():
    env = gymnasium.make("corl_bench/AntDir-v0", direction=np.pi / 2)
    reference_env = gymnasium.make("Ant-v5", include_cfrc_ext_in_observation=False).unwrapped
    for action, step, expected, velocity in step_in_lockstep(env, reference_env, 40):
        np.testing.assert_allclose(step[0], expected[0], atol=1e-4)
        assert step[1] == pytest.approx(velocity[1] + 1 - 0.5 * action @ action, abs=1e-4)
        assert step[2] == expected[2]


def test_cheetah_step_matches_gymnasium_with_velocity_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gymnasium.make("corl_bench/CheetahVel-v0", velocity=0.4)
    assert not list(tmp_path.iterdir())  # Gymnasium's env writes MUJOCO_LOG.TXT.
    reference_env = gymnasium.make("HalfCheetah-v5").unwrapped
    for action, step, expected, _ in step_in_lockstep(env, reference_env, 30):
        mujoco.mj_kinematics(reference_env.model, reference_env.data)
        np.testing.assert_allclose(step[0], [*expected[0], *reference_env.data.body("torso").xpos], atol=1e-4)
        assert step[1] == pytest.approx(-abs(expected[4]["x_velocity"] - 0.4) - 0.05 * action @ action, abs=1e-4)


def test_walker_step_with_default_parameters_matches_gymnasium():
    reference_env = gymnasium.make("Walker2d-v5", xml_file="walker2d.xml").unwrapped
    reference_env.model.opt.timestep = 0.004
    terminations = []
    for _, step, expected, _ in step_in_lockstep(gymnasium.make("corl_bench/WalkerPar-v0"), reference_env, 30):
        np.testing.assert_allclose(step[0], expected[0], atol=1e-4)
        assert step[2] == expected[2]
        assert step[1] == pytest.approx(
            expected[1] + step[2], abs=1e-4
        )  # WalkerPar pays the survival bonus on the last step too.
        terminations.append(step[2])
    assert set(terminations) == {False, True}


@pytest.mark.parametrize(("name", "factor_count"), [("mass", 7), ("inertia", 7), ("friction", 8), ("damping", 9)])
def test_walker_modified_parameter_changes_dynamics_and_is_pickled(name, factor_count):
    def get_final_observation(env):
        env.reset(seed=0)
        return [env.step(np.full(6, 0.5))[0] for _ in range(15)][-1]

    modified_env = gymnasium.make("corl_bench/WalkerPar-v0", **{name: [0.4] * factor_count}).unwrapped
    assert (
        np.abs(
            get_final_observation(modified_env) - get_final_observation(gymnasium.make("corl_bench/WalkerPar-v0"))
        ).max()
        > 1e-3
    )
    np.testing.assert_array_equal(
        get_final_observation(pickle.loads(pickle.dumps(modified_env))), get_final_observation(modified_env)
    )


def test_step_out_of_bounds_action_is_clipped_before_control_cost():
    rewards = []
    for magnitude in (1.0, 50.0):
        env = TASKS[0].make_env()
        env.reset(seed=0)
        rewards.append(env.step(np.full(8, magnitude))[1])
    assert rewards[0] == rewards[1]


def test_step_unstable_simulation_raises_simulation_error():
    env = TASKS[0].make_env()
    env.reset(seed=0)
    env.unwrapped.simulation.qvel[:] = 1e12
    with pytest.raises(SimulationError, match="unstable"):
        env.step(np.zeros(8))


def test_env_invalid_parameter_or_action_raises_usage_error():
    with pytest.raises(UsageError, match="7 positive factors"):
        gymnasium.make("corl_bench/WalkerPar-v0", mass=[1, 2])
    env = TASKS[0].make_env().unwrapped
    env.reset(seed=0)
    with pytest.raises(UsageError, match="NaN"):
        env.step(np.full(8, np.nan))
    with pytest.raises(UsageError, match="shape"):
        env.step(np.zeros(1))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_render_without_display_raises_and_names_mujoco_gl(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(CorlError, match="MUJOCO_GL=egl"):
        TASKS[0].make_env(render_mode="rgb_array").unwrapped.render()


@pytest.mark.slow
@pytest.mark.skipif(not find_library("OSMesa"), reason="needs libOSMesa")
def test_render_after_steps_returns_a_different_image():
    script = """
import corl_bench, numpy as np
env = corl_bench.make_sequence("walker-par")[0].make_env(render_mode="rgb_array")
env.reset(seed=0)
first = env.render()
for _ in range(10):
    env.step(np.ones(6))
assert first.shape == (480, 480, 3) and first.dtype == np.uint8 and first.std() > 10
assert (env.render() != first).any()
env.close()
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "MUJOCO_GL": "osmesa"}, check=True)


def test_pickled_vector_env_continues_the_same_episodes():
    env = gymnasium.make_vec("corl_bench/AntDir-v0", 2, direction=1.0, max_episode_steps=6)
    env.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (10, 2, 8))
    for action in actions[:4]:
        env.step(action)
    restored_env = pickle.loads(pickle.dumps(env))
    for action in actions[4:]:
        np.testing.assert_equal(restored_env.step(action), env.step(action))
