"""Registers the tasks with Gymnasium. MuJoCo and ALE are imported when an env is first made."""

import gymnasium

from corl_bench.envs.robots import ROBOT_CLASSES

if not hasattr(gymnasium.vector, "AutoresetMode"):
    raise ImportError(
        f"corl_bench needs Gymnasium 1.1 or later, and this is {gymnasium.__version__}. Installing d3rlpy 2.8.1 "
        'downgrades it. Upgrade it with: pip install "gymnasium>=1.1"'
    )

HORIZON = 200
ATARI_HORIZON = 12_500

gymnasium.register("corl_bench/Atari-v0", "corl_bench.envs.atari:AtariEnv", max_episode_steps=ATARI_HORIZON)

ROBOT_IDS = {f"corl_bench/{name}-v0": name for name in ROBOT_CLASSES}
"""Env id -> robot name."""

for _env_id, _robot_name in ROBOT_IDS.items():
    gymnasium.register(
        _env_id,
        entry_point=f"corl_bench.envs.single:{_robot_name}Env",
        vector_entry_point=f"corl_bench.envs.vector:{_robot_name}VectorEnv",
        max_episode_steps=HORIZON,
    )
