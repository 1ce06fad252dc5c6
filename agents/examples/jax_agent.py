"""Behaviour cloning in JAX and Optax, with a small network for each task. `jax.vmap` learns seeds together."""

from dataclasses import dataclass
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax


def forward(layers, x):
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return jnp.tanh(x @ layers[-1][0] + layers[-1][1])


def stack(*trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def select(tree, index):
    return jax.tree.map(lambda array: array[index], tree)


@dataclass
class JaxCloner:
    width: int = 64
    rate: float = 1e-3

    def initialize_layers(self, task, data):
        sizes = [data.observations.shape[1], self.width, self.width, data.actions.shape[1]]
        keys = jax.random.split(jax.random.key(task.seed), 3)
        return [
            (jax.random.normal(key, (inputs, outputs)) / inputs**0.5, jnp.zeros(outputs))
            for key, (inputs, outputs) in zip(keys, pairwise(sizes), strict=True)
        ]

    def learn(self, task, data, memory):
        return self.learn_batch([task], [data], [memory])[0]

    def learn_batch(self, tasks, data, memories):
        """Each argument has one entry per seed, and every array below has a leading seed axis."""
        layers = stack(*map(self.initialize_layers, tasks, data, strict=True))
        optimizer, rngs = optax.adam(self.rate), [np.random.default_rng(task.seed) for task in tasks]

        @jax.jit
        @jax.vmap
        def update(layers, optimizer_state, observations, actions):
            loss, grads = jax.value_and_grad(lambda p: ((forward(p, observations) - actions) ** 2).mean())(layers)
            updates, optimizer_state = optimizer.update(grads, optimizer_state)
            return optax.apply_updates(layers, updates), optimizer_state, loss

        def make_memories():
            return [{**memory, tasks[0].index: select(layers, index)} for index, memory in enumerate(memories)]

        optimizer_state = jax.vmap(optimizer.init)(layers)
        for step in range(1, tasks[0].steps + 1):
            batches = stack(*(dataset.sample(256, rng) for dataset, rng in zip(data, rngs, strict=True)))
            layers, optimizer_state, losses = update(layers, optimizer_state, batches.observations, batches.actions)
            if step % 100 == 0:
                for task, memory, loss in zip(tasks, make_memories(), losses, strict=True):
                    task.report(step, memory, loss=loss)
        return make_memories()

    def policy(self, task, memory):
        return jax.jit(lambda observations: forward(memory[task.index], observations))
