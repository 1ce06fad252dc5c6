"""The task-conditioned policies and the long sequences' datasets."""

import math
from statistics import fmean

import gymnasium
import numpy as np
import pytest

from corl_bench import UsageError, custom_sequence, make_sequence
from corl_datasets.mujoco.families import AntDirFamily, AntMotorFamily
from corl_datasets.mujoco.family_env import FamilyEnv


def test_ant_encoding_gives_the_same_episode_in_all_four_quadrants():
    outcomes = []
    for quarter_turns in range(4):
        env_kwargs = {"direction": 0.3 + quarter_turns * math.pi / 2}
        family, env = AntDirFamily(env_kwargs), gymnasium.make(AntDirFamily.env_id, **env_kwargs)
        env.reset(seed=0)
        simulation = env.unwrapped.simulation
        simulation.qpos[0], simulation.qvel[0] = simulation.model.qpos0, 0
        for actions in np.random.default_rng(0).uniform(-1, 1, (15, 1, 8)):
            observation, reward, *_ = env.step(family.decode_actions(actions)[0])
        outcomes.append([*family.encode_observations(observation[None])[0], reward])
    np.testing.assert_allclose(outcomes, [outcomes[0]] * 4, atol=1e-4)


def test_family_env_draws_a_direction_per_episode():
    env = FamilyEnv(AntDirFamily)
    lateral_components = [env.reset()[0][2] for _ in range(8)]
    assert np.ptp(lateral_components) > 0.6


def test_ant_with_changed_motors_follows_the_same_path_under_the_decoded_actions():
    final_observations = []
    for env_kwargs in ({}, {"gear": [2, -1, 1, 1, -2, 1, 4, -1]}):
        family, env = AntMotorFamily(env_kwargs), gymnasium.make(AntMotorFamily.env_id, **env_kwargs)
        env.reset(seed=0)
        actions = np.random.default_rng(0).uniform(-1, 1, (10, 1, 8))
        final_observations.append([env.step(family.decode_actions(action)[0])[0] for action in actions][-1])
    np.testing.assert_allclose(*final_observations, atol=1e-4)


@pytest.mark.parametrize("name", ["ant-dir", "ant-motor"])
def test_long_sequence_shares_no_task_with_its_twin_and_its_policy_beats_doing_nothing(name):
    tasks = [*make_sequence(f"{name}-long"), *make_sequence(f"{name}-long-dev")]
    assert len({str(task.env_kwargs) for task in tasks}) == 40
    assert fmean(task.references.normalize(task.references.do_nothing) for task in tasks) < 0.5
    assert all(task.references.behaviour > task.references.do_nothing for task in tasks)


@pytest.mark.slow
def test_sequence_file_on_the_long_track_builds_a_new_direction_without_training():
    task_config = {"env": "corl_bench/AntDir-v0", "kwargs": {"direction": 2.0}}
    sequence = custom_sequence("directions", [task_config], track="long", rows=400)
    assert (sequence.shuffled, sequence.budget().get_limit_bytes(200)) == (True, 128 * 1024)
    data = sequence[0].load_dataset()
    assert len(data) == 400
    assert data.episode_returns.max() > 1.5 * sequence[0].references.do_nothing


def test_family_policy_for_a_robot_without_one_is_refused():
    with pytest.raises(UsageError, match="family_policy = false"):
        custom_sequence("speeds", [{"env": "corl_bench/CheetahVel-v0"}], track="long")
