"""Turns any of d3rlpy's Q-learning algorithms into an agent, for vector observations.

    corl-bench check agents/examples/d3rlpy_agent.py:D3rlpy -o algorithm=IQL

Only the networks that select actions are stored: critics and optimisers are reinitialised for each task.
"""

import d3rlpy
import gymnasium
import numpy as np
import torch
from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer

from corl_bench.errors import unknown_name


def to_d3rlpy(data, space):
    """Convert `data` directly, because `d3rlpy.datasets.get_minari` misaligns observations and actions."""
    episodes = []
    for start, stop in data.episode_bounds:
        states, actions, rewards, next_states, terminations, _ = data[start:stop]
        actions, rewards = actions.reshape(len(rewards), -1), rewards[:, None]
        if not terminations[-1]:  # d3rlpy takes the last row of a truncated episode only as a next state.
            states = np.vstack([states, next_states[-1:]])
            actions, rewards = np.vstack([actions, actions[-1:]]), np.vstack([rewards, 0 * rewards[-1:]])
        episodes.append(Episode(states, actions, rewards, bool(terminations[-1])))
    is_discrete = isinstance(space, gymnasium.spaces.Discrete)
    action_type = d3rlpy.ActionSpace.DISCRETE if is_discrete else d3rlpy.ActionSpace.CONTINUOUS
    size = gymnasium.spaces.flatdim(space)
    names = ("observation_signature", "action_signature", "reward_signature")
    signatures = {name: getattr(episodes[0], name) for name in names}
    return ReplayBuffer(InfiniteBuffer(), episodes=episodes, action_space=action_type, action_size=size, **signatures)


class D3rlpy:
    """`config` goes to `d3rlpy.algos.<algorithm>Config`.

    With `separate`, there is one policy per task. Otherwise one policy is fine-tuned on each task in turn.
    """

    def __init__(self, algorithm="IQL", hidden=(128, 128), separate=True, **config):
        self.algorithm, self.hidden, self.separate, self.config = algorithm, list(hidden), separate, config
        self.name = f"d3rlpy-{algorithm}" + ("" if separate else "-finetune")
        self.make_config()  # Rejects an unknown option before training.

    def make_config(self):
        algorithm_names = [name.removesuffix("Config") for name in dir(d3rlpy.algos) if name.endswith("Config")]
        if self.algorithm not in algorithm_names:
            raise unknown_name("algorithm", self.algorithm, algorithm_names)
        config_class = getattr(d3rlpy.algos, f"{self.algorithm}Config")
        for name in self.config.keys() - config_class.__dataclass_fields__.keys():
            raise unknown_name("option", name, ["algorithm", "hidden", "separate", *config_class.__dataclass_fields__])
        fields = [name for name in config_class.__dataclass_fields__ if name.endswith("encoder_factory")]
        encoders = {name: d3rlpy.models.VectorEncoderFactory(self.hidden) for name in fields}
        return config_class(**{**encoders, **self.config})

    def build_algorithm(self, task, weights):
        algorithm = self.make_config().create(device=task.device if task.device != "cpu" else False)
        algorithm.create_impl(task.observation_space.shape, gymnasium.spaces.flatdim(task.action_space))
        for name, module in vars(algorithm.impl.modules).items():
            if state := weights.get(name.removeprefix("targ_")):
                module.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
        return algorithm

    def get_policy_weights(self, algorithm):
        """Return the weights of each network that `algorithm.predict` calls."""
        modules = vars(algorithm.impl.modules)
        networks = {name: module for name, module in modules.items() if isinstance(module, torch.nn.Module)}
        called_names, hooks = set(), []
        for name, network in networks.items():
            for layer in network.modules():
                hooks.append(layer.register_forward_hook(lambda *_, name=name: called_names.add(name)))
        algorithm.predict(np.zeros((2, *algorithm.observation_shape), np.float32))
        for hook in hooks:
            hook.remove()
        return {name: networks[name].state_dict() for name in sorted(called_names)}

    def learn(self, task, data, memory):
        d3rlpy.seed(task.seed)
        mean, std = data.observations.mean(0), data.observations.std(0) + 1e-3
        buffer = to_d3rlpy(data, task.action_space)
        weights_key = task.index if self.separate else 0
        algorithm = self.build_algorithm(task, memory.get("weights", {}).get(weights_key, {}))
        for step in range(1, task.steps + 1):
            batch = buffer.sample_transition_batch(algorithm.batch_size)
            for states in (batch.observations, batch.next_observations):
                states[:] = (states - mean) / std
            losses = algorithm.update(batch)
            if step % 100 == 0:
                task.report(step, **losses)
        weights = {**memory.get("weights", {}), weights_key: self.get_policy_weights(algorithm)}
        return {"weights": weights, "scales": [*memory.get("scales", []), (mean, std)]}

    def policy(self, task, memory):
        algorithm = self.build_algorithm(task, memory["weights"][task.index if self.separate else 0])
        mean, std = memory["scales"][task.index]
        return lambda observations: algorithm.predict((observations - mean) / std)
