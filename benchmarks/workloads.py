"""TD3+BC updates in each implementation.

A workload is a function that takes a repeat count, runs that many repeats, and returns the elapsed seconds.
"""

import tempfile
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import numpy as np


@dataclass(frozen=True)
class WorkloadConfig:
    """Network, batch and dataset sizes. The defaults are those of ant-dir."""

    observation_size: int = 27
    action_size: int = 8
    hidden_size: int = 128
    batch_size: int = 256
    row_count: int = 200_000
    device: str = "cpu"
    seed_count: int = 1
    """Seeds that are trained together. A repeat is one update of each."""

    def __str__(self):
        return f"{self.hidden_size}x{self.hidden_size}, batch {self.batch_size:,}, {self.row_count:,} rows"


def make_synthetic_dataset(config):
    """Return random transitions in episodes of 200 steps."""
    from corl_bench import Dataset

    rng = np.random.default_rng(0)
    states = rng.standard_normal((config.row_count + 1, config.observation_size), dtype=np.float32)
    actions = rng.uniform(-1, 1, (config.row_count, config.action_size)).astype(np.float32)
    rewards = states[:-1, 0] + actions[:, 0]
    truncations = np.arange(config.row_count) % 200 == 199
    return Dataset(states[:-1], actions, rewards, states[1:], np.zeros(config.row_count, bool), truncations)


def make_synthetic_task(config, index=0):
    """Return task `index` of five, with a budget of 1,000 rows per task."""
    import gymnasium

    from corl_bench import Budget, Task
    from corl_bench.core.budget import count_transition_bytes

    spaces = [gymnasium.spaces.Box(-1, 1, (size,)) for size in (config.observation_size, config.action_size)]
    budget = Budget(0, 1000 * count_transition_bytes(config.observation_size, config.action_size))
    return Task(index, 5, *spaces, 2, 0, budget, config.device)


def make_workload(function):
    """Return a workload that calls `function` once per repeat."""

    def run_repeats(count):
        start_time = perf_counter()
        for _ in range(count):
            function()
        return perf_counter() - start_time

    return run_repeats


def make_learn_workload(agent, task, data, memory, seed_count=1):
    """Return a workload that calls `agent.learn(task, data, memory)` with one step per repeat.

    It times the interval between the first and the last progress report, scaled to all steps. Set-up is thus excluded,
    as it is for the baselines; the `run` benchmark includes it.
    """

    def train(update_count):
        reports = []
        reporting_task = replace(
            task, steps=update_count, report_callback=lambda step, *_: reports.append((step, perf_counter()))
        )
        if seed_count == 1:
            agent.learn(reporting_task, data, memory)
        else:
            others = [
                replace(task, steps=update_count, seed=seed, report_callback=lambda *_: None)
                for seed in range(1, seed_count)
            ]
            agent.learn_batch([reporting_task, *others], [data] * seed_count, [memory] * seed_count)
        steps, seconds = np.subtract(reports[-1], reports[0])
        return seconds * update_count / steps

    return train


def make_corl_bench_workload(config, agent_name="finetune", task_index=0, **options):
    """Return the updates of a reference agent with `options` on task `task_index`, after the earlier tasks."""
    import corl_agents
    from corl_bench.core.memory import dumps, loads

    data, memory = make_synthetic_dataset(config), {}
    make_agent = partial(corl_agents.make, agent_name, hidden=(config.hidden_size,) * 2, batch_size=config.batch_size)
    for index in range(task_index):
        memory = loads(dumps(make_agent().learn(make_synthetic_task(config, index), data, memory)))
    agent = make_agent(**{"compile": True, **options})
    return make_learn_workload(agent, make_synthetic_task(config, task_index), data, memory, config.seed_count)


def make_peak_workload(config):
    """Return a workload with the FLOP count of an update per repeat, in large square products of the same dtype."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from corl_agents.compilation.precision import get_matmul_dtype

    run_eager_updates = make_corl_bench_workload(replace(config, row_count=200), compile=False)
    square = torch.rand(768, 768, dtype=get_matmul_dtype())
    with FlopCounterMode(display=False) as counter:
        run_eager_updates(4)
    products_per_update = counter.get_total_flops() / 4 / (2 * len(square) ** 3)
    return lambda update_count: make_workload(lambda: square @ square)(round(update_count * products_per_update))


def make_d3rlpy_workload(config):
    """Return d3rlpy's `update` on batches from its own buffer, without logging, saving or evaluation."""
    import d3rlpy
    import structlog

    structlog.configure(logger_factory=structlog.PrintLoggerFactory(tempfile.TemporaryFile("w")))  # noqa: SIM115
    data = make_synthetic_dataset(config)
    buffer = d3rlpy.dataset.MDPDataset(
        data.observations,
        data.actions,
        data.rewards,
        data.terminations,
        data.truncations,
        action_space=d3rlpy.ActionSpace.CONTINUOUS,
    )
    encoder = d3rlpy.models.VectorEncoderFactory([config.hidden_size] * 2)
    algorithm = d3rlpy.algos.TD3PlusBCConfig(
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        actor_learning_rate=3e-3,
        critic_learning_rate=1e-3,
        batch_size=config.batch_size,
    ).create(device=f"{config.device}:0")
    algorithm.build_with_dataset(buffer)
    return make_workload(lambda: algorithm.update(buffer.sample_transition_batch(config.batch_size)))


def make_jax_workload(config):
    """Return one `jit` around a `scan` of 100 updates, with the data on the device and the state donated.

    Several seeds are one `vmap` around the `scan`.

    It is in float32, since XLA's CPU products are no faster in bfloat16.
    """
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_platforms", config.device)
    data = make_synthetic_dataset(config)
    columns = tuple(jnp.asarray(column, jnp.float32) for column in data[:][:5])
    actor_adam, critic_adam = optax.adam(3e-3), optax.adam(1e-3)

    def init_mlp(key, input_size, output_size):
        widths = [input_size, config.hidden_size, config.hidden_size, output_size]
        keys = jax.random.split(key, 3)
        return [
            (jax.random.uniform(k, (m, n), minval=-1) / m**0.5, jnp.zeros(n))
            for k, m, n in zip(keys, widths, widths[1:], strict=False)
        ]

    def apply_mlp(layers, x):
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def apply_actor(actor, s):
        return jnp.tanh(apply_mlp(actor, s))

    def apply_critic(critic, s, a):
        return apply_mlp(critic, jnp.concatenate([s, a], 1))[:, 0]

    def apply_gradient_step(adam, loss, params, moments):
        deltas, moments = adam.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, deltas), moments

    def train_step(state, key, columns):
        actor, critics, targets, actor_moments, critic_moments = state
        for update_key in jax.random.split(key):
            row_key, noise_key = jax.random.split(update_key)
            rows = jax.random.randint(row_key, (config.batch_size,), 0, config.row_count)
            s, a, r, next_s, done = (column[rows] for column in columns)
            noise = (0.2 * jax.random.normal(noise_key, a.shape)).clip(-0.5, 0.5)
            next_a = (apply_actor(targets[0], next_s) + noise).clip(-1, 1)
            next_value = jnp.minimum(*(apply_critic(critic, next_s, next_a) for critic in targets[1]))
            td_target = r + 0.99 * (1 - done) * next_value

            def compute_critic_loss(critics, s=s, a=a, td_target=td_target):
                return sum(((apply_critic(critic, s, a) - td_target) ** 2).mean() for critic in critics)

            critics, critic_moments = apply_gradient_step(critic_adam, compute_critic_loss, critics, critic_moments)

        def compute_actor_loss(actor):
            policy_actions = apply_actor(actor, s)
            value = apply_critic(critics[0], s, policy_actions)
            weight = 2.5 / jax.lax.stop_gradient(jnp.abs(value).mean())
            return -weight * value.mean() + ((policy_actions - a) ** 2).mean()

        actor, actor_moments = apply_gradient_step(actor_adam, compute_actor_loss, actor, actor_moments)
        targets = optax.incremental_update((actor, critics), targets, 0.005)
        return (actor, critics, targets, actor_moments, critic_moments), None

    def run_100_updates(state, seed, columns):
        keys = jax.random.split(jax.random.key(seed), 50)
        return jax.lax.scan(lambda state, key: train_step(state, key, columns), state, keys)[0]

    def run_each_seed(states, seed, columns):
        seeds = seed * config.seed_count + jnp.arange(config.seed_count)
        return jax.vmap(run_100_updates, (0, 0, None))(states, seeds, columns)

    scan = jax.jit(run_100_updates if config.seed_count == 1 else run_each_seed, donate_argnums=0)
    keys = jax.random.split(jax.random.key(0), 3)
    actor = init_mlp(keys[0], config.observation_size, config.action_size)
    critics = [init_mlp(key, config.observation_size + config.action_size, 1) for key in keys[1:]]
    initial_state = (actor, critics, (actor, critics), actor_adam.init(actor), critic_adam.init(critics))
    if config.seed_count > 1:
        initial_state = jax.tree.map(lambda array: jnp.stack([array] * config.seed_count), initial_state)

    def train(update_count):
        state, start_time = jax.tree.map(jnp.copy, initial_state), perf_counter()
        for seed in range(update_count // 100):
            state = scan(state, seed, columns)
        jax.block_until_ready(state)
        return perf_counter() - start_time

    return train
