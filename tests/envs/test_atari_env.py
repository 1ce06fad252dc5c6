import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from corl_bench import AgentError, UsageError, make_sequence
from corl_bench.sequences.evaluation import collect_episode_returns


def test_atari_env_passes_check_env_and_rejects_invalid_actions():
    env = gymnasium.make("corl_bench/Atari-v0", game="breakout", render_mode="rgb_array").unwrapped
    check_env(env)
    for action in (4, -1, 1.5):
        with pytest.raises(UsageError, match="not in Discrete"):
            env.step(action)


@pytest.mark.parametrize("action", [4, -1, 0.5])
def test_evaluation_with_invalid_action_raises_instead_of_hanging(action):
    breakout = make_sequence("atlantis-breakout")[1]
    with pytest.raises(AgentError, match="not in Discrete"):
        collect_episode_returns(breakout, lambda: lambda stacks: np.full(len(stacks), action), [0])
