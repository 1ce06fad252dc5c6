"""Workloads that build and read datasets, with their baselines. workloads.py defines a workload."""

import gymnasium
import numpy as np
from workloads import make_workload

from corl_bench import make_sequence

GYMNASIUM_ENVS = {
    "ant-dir": ("Ant-v5", {"include_cfrc_ext_in_observation": False}),
    "walker-par": ("Walker2d-v5", {}),
    "cheetah-vel": ("HalfCheetah-v5", {}),
}
"""Sequence name -> Gymnasium's env with the same robot and the same number of physics steps per action."""


def _make_step_workload(env):
    """Step with random actions. Finished envs reset automatically, so both implementations take as many steps."""
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    return make_workload(lambda: env.step(rng.uniform(-1, 1, env.action_space.shape).astype(np.float32)))


def make_corl_bench_env_workload(sequence_name, num_envs):
    """Return steps of corl_bench's vector env for the first task of the sequence."""
    task = make_sequence(sequence_name)[0]
    return _make_step_workload(gymnasium.make_vec(task.env_id, num_envs, **task.env_kwargs))


def make_gymnasium_env_workload(sequence_name, num_envs):
    """Return steps of Gymnasium's `SyncVectorEnv` with the robot of the sequence."""
    env_id, env_kwargs = GYMNASIUM_ENVS[sequence_name]
    return _make_step_workload(gymnasium.make_vec(env_id, num_envs, "sync", max_episode_steps=200, **env_kwargs))


def make_corl_bench_load_workload(sequence_name, quality):
    """Return loads of the first task's dataset, each of which verifies every file's checksum."""
    return make_workload(make_sequence(sequence_name, quality)[0].load_dataset)


def make_minari_load_workload(sequence_name, quality):
    """Return Minari's reads of every episode of the first task's dataset."""
    import minari

    task = make_sequence(sequence_name, quality)[0]
    task.prepare()
    return make_workload(lambda: list(minari.load_dataset(task.dataset_id).iterate_episodes()))


def make_corl_bench_sac_workload(batch_size, row_count=50_000):
    """Return SAC updates at Ant's sizes. As in `SacTrainer`, the actor is updated at every second one."""
    import torch

    from corl_agents.compilation.step import CompiledStep
    from corl_datasets.mujoco.sac import SAC

    sac = SAC(27, 8, torch.Generator().manual_seed(0))
    train_step, replay = CompiledStep(sac.train_step, traceable=True), torch.rand(row_count, sum(sac.column_sizes))
    run_steps = make_workload(
        lambda: train_step(replay, torch.randint(row_count, (2, batch_size)), torch.randn(3, batch_size, 8))
    )
    return lambda update_count: run_steps(update_count // 2)


def make_sb3_sac_workload(batch_size, row_count=50_000):
    """Return Stable-Baselines3's `train`. It cannot delay the actor, which is updated every time."""
    from stable_baselines3 import SAC
    from stable_baselines3.common.logger import Logger

    env_id, env_kwargs = GYMNASIUM_ENVS["ant-dir"]
    env = gymnasium.make(env_id, **env_kwargs)
    model = SAC("MlpPolicy", env, 1e-3, row_count, policy_kwargs={"net_arch": [128, 128]}, device="cpu")
    model.set_logger(Logger(None, []))
    buffer, rng = model.replay_buffer, np.random.default_rng(0)
    for column in (buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations):
        column[:] = rng.random(column.shape)
    buffer.full = True
    return lambda update_count: make_workload(lambda: model.train(update_count, batch_size))(1)
