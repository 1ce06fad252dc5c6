"""The Atari agents, their network and their state buffer."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from support import make_task
from support.atari import make_atari_sequence

import corl_agents
from corl_agents.adam import Adam
from corl_agents.atari import autoencoder, state_buffer
from corl_agents.atari.codecs import CODECS
from corl_agents.atari.dueling import (
    HEAD_KEYS,
    GreedyPolicy,
    compute_q_values,
    init_network,
    load_network,
    predict_q_values,
    to_pixels,
)
from corl_agents.atari.student import (
    LOSSES,
    DistillationConfig,
    DistillationData,
    DistillationTrainer,
    Initialization,
    compute_sampling_cdf,
)
from corl_bench import Budget, Dataset, Task, UsageError, make_sequence, memory_bytes, run
from corl_bench.core.budget import UNLIMITED
from corl_bench.core.frames import FrameStacks
from corl_bench.core.memory import dumps, loads
from corl_bench.data import store
from corl_bench.data.episodes import Episode, Episodes

ROW_COUNT = 80


def play_random_episode(env, rng):
    """Return an episode of `ROW_COUNT` random actions."""
    actions = rng.integers(env.action_space.n, size=ROW_COUNT)
    observations = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)]
    return Episode(0, np.stack(observations)[:, -1], actions, np.zeros(ROW_COUNT, np.float32), False)


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    return make_atari_sequence(tmp_path_factory.mktemp("teachers"), rows=200_000)


@pytest.fixture(scope="module")
def datasets(sequence):
    """One dataset per game, labelled by its teacher. A build would start worker processes, which takes far longer."""
    rng = np.random.default_rng(0)
    rollouts = [Episodes.concatenate([play_random_episode(spec.make_env(), rng)]) for spec in sequence]
    return [
        spec.source.add_teacher_outputs(spec, episodes).to_dataset()
        for spec, episodes in zip(sequence, rollouts, strict=True)
    ]


def make_atari_task(index=1, steps=20, budget=UNLIMITED):
    return Task(index, 2, Box(0, 255, (4, 84, 84), np.uint8), Discrete(4), steps, 0, budget)


def make_numbered_episodes(lengths):
    """Return episodes of the given `lengths`. Frame k of the whole dataset is filled with k + 1."""
    frames = np.arange(1, sum(lengths) + len(lengths) + 1, dtype=np.uint8)[:, None, None] * np.ones((2, 2), np.uint8)
    chunks = np.split(frames, np.cumsum(np.add(lengths, 1))[:-1])
    episodes = [Episode(0, chunk, np.zeros(len(chunk) - 1), np.zeros(len(chunk) - 1), True) for chunk in chunks]
    return Episodes.concatenate(episodes)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.sampled_from(["raw", "zstd"]), st.randoms())
def test_state_buffer_with_any_subset_of_states_round_trips_within_episode_bounds(lengths, codec, random):
    episodes = make_numbered_episodes(lengths)
    states = episodes.to_dataset().observations
    expected = [
        [0, 0, 0, *episode.states[:, 0, 0]][t : t + 4] for episode in episodes for t in range(len(episode.rewards))
    ]
    assert states[:][:, :, 0, 0].tolist() == expected
    rows = random.sample(range(len(states)), random.randint(1, len(states)))
    stored = state_buffer.pack_states(states, np.array(rows), CODECS[codec].make_encoder(states.frames, None))
    np.testing.assert_array_equal(
        state_buffer.unpack_states(loads(dumps(stored)), CODECS[codec])[:], states[sorted(rows)]
    )


@given(st.integers(0, 30_000), st.integers(0, 500), st.floats(0.5, 1))
def test_fill_capacity_with_any_size_function_returns_a_maximal_or_nearly_full_buffer(capacity, overhead, power):
    def compute_size(count):
        return overhead + int(20 * count**power)

    packed = state_buffer.fill_capacity(
        lambda count: {"count": count, "x": bytes(compute_size(count) - 8)}, 1000, capacity
    )
    if packed is None:
        assert compute_size(1) > capacity
    else:
        count = packed["count"]
        assert compute_size(count) <= capacity
        assert count == 1000 or compute_size(count + 1) > capacity or compute_size(count) >= 0.99 * capacity


def test_dueling_network_in_either_precision_equals_a_torch_nn_module():
    nn, params = torch.nn, init_network(6, torch.Generator().manual_seed(0))
    layers = {"conv0": nn.Conv2d(4, 16, 8, 4), "conv1": nn.Conv2d(16, 32, 4, 2), "conv2": nn.Conv2d(32, 32, 3)}
    net = nn.ModuleDict(
        {**layers, "hidden": nn.Linear(1568, 256), "norm": nn.LayerNorm(256), "head": nn.Linear(256, 7)}
    )
    net.load_state_dict(params)
    stacks = np.random.default_rng(0).integers(256, size=(3, 4, 84, 84), dtype=np.uint8)
    x = torch.tensor(stacks) / 255
    for layer in layers.values():
        x = layer(x).relu()
    outputs = net.head(net.norm(net.hidden(x.movedim(1, 3).flatten(1))).relu())
    expected = (outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(1, keepdim=True)).detach()
    torch.testing.assert_close(compute_q_values(params, to_pixels(stacks)), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        compute_q_values(params, to_pixels(stacks, dtype=torch.bfloat16)), expected, atol=0.01, rtol=0
    )


def test_greedy_policy_with_finished_episodes_skips_them_until_the_next_batch():
    network = init_network(6, torch.Generator().manual_seed(1))
    stacks = np.random.default_rng(0).integers(256, size=(6, 4, 84, 84), dtype=np.uint8)
    policy, best_actions, done = (
        GreedyPolicy(network),
        predict_q_values(network, stacks).argmax(1),
        np.arange(6) % 2 == 0,
    )
    assert best_actions[done].any()
    policy.observe(np.zeros(6), done)
    np.testing.assert_array_equal(policy(stacks), np.where(done, 0, best_actions))
    policy.observe(np.zeros(6), np.ones(6, bool))
    np.testing.assert_array_equal(policy(stacks[:4]), best_actions[:4])


def test_distillation_losses_on_random_distributions_equal_torch_functional():
    log_p, target = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    functional, target = torch.nn.functional, target.exp()
    for name, expected in [
        ("mse", functional.mse_loss(log_p.exp(), target)),
        ("kl", functional.kl_div(log_p, target, reduction="sum") / 20),
        ("bce", functional.binary_cross_entropy(log_p.exp(), target)),
    ]:
        torch.testing.assert_close(LOSSES[name](log_p, target).mean(), expected, atol=1e-4, rtol=0)


def test_sampling_cdf_for_given_q_values_is_proportional_to_random_action_regret():
    q = np.array([[5, 5], [1, 3], [-6, 0]], np.float32)
    np.testing.assert_allclose(compute_sampling_cdf(q), [0, 0.25, 1], atol=1e-5)
    np.testing.assert_allclose(compute_sampling_cdf(q[[0, 0]]), [0.5, 1])


@pytest.mark.parametrize("low_regret_game", [0, 1])
def test_distillation_trainer_with_two_candidates_selects_the_lower_relative_regret(datasets, low_regret_game):
    """The teachers have opposite Q-values. A `value_scale` of 1e6 makes the regret of `low_regret_game` negligible."""
    data = datasets[0]
    games = [
        DistillationData(data.observations, sign * data.teacher_q, 1e6 if i == low_regret_game else 1)
        for i, sign in enumerate([1, -1])
    ]
    teachers = [
        {name: sign * array[None] if name in HEAD_KEYS else array for name, array in data.teacher_weights.items()}
        for sign in (1, -1)
    ]
    task = make_atari_task()
    trainer = DistillationTrainer(DistillationConfig(rate=1e-7, batch_size=1), task, games, teachers[0])
    weights = trainer.train([Initialization(teacher, [1, 1]) for teacher in teachers])
    np.testing.assert_allclose(weights["head.weight"], teachers[1 - low_regret_game]["head.weight"], atol=1e-5)
    assert trainer.completed_steps == task.steps  # This includes the trials.


def learn_pair(datasets, agent, steps, budget=UNLIMITED):
    """Return the task and the memory of each stage, and assert that the memory is within the budget."""
    memory, stages = {}, []
    for index, data in enumerate(datasets):
        task = make_atari_task(index, steps, budget)
        memory = loads(dumps(agent.learn(task, data, memory)))
        assert memory_bytes(memory) <= task.budget_bytes
        stages.append((task, memory))
    return stages


def compute_teacher_agreement(datasets, agent, steps):
    """Return the fraction of each game's states in which the final policy selects the teacher's action."""
    budget = Budget(memory_bytes(datasets[0].teacher_weights), 10**6)
    task, memory = learn_pair(datasets, agent, steps, budget)[-1]
    predictions = [
        agent.policy(replace(task, index=i), memory)(data.observations[:]) for i, data in enumerate(datasets)
    ]
    return [(actions == data.teacher_q.argmax(1)).mean() for actions, data in zip(predictions, datasets, strict=True)]


@pytest.mark.slow
def test_q_distill_after_two_games_retains_the_first_better_than_finetune(datasets):
    student, finetuned = (
        compute_teacher_agreement(datasets, corl_agents.make(name, batch_size=6), 40)
        for name in ("q-distill", "finetune")
    )
    assert student[0] > finetuned[0] + 0.15
    assert min(student) > 0.6
    assert compute_teacher_agreement(datasets, corl_agents.make("separate"), 1) == [1, 1]


def record_updates(name, options):
    """Return the training properties of 20 mocked updates on two-state games, on a device with bfloat16.

    A state's newest frame is filled with 2 * game + row. Only row 1 has regret.
    """
    weights = {key: tensor.numpy() for key, tensor in init_network(3, torch.Generator().manual_seed(0)).items()}
    q_values, rows, updates = np.float32([[1, 1, 1], [0, 0, 1]]), np.arange(2), []
    frames = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((84, 84), np.uint8)
    games = [DistillationData(FrameStacks(frames, rows + start, rows * 0), q_values, 1) for start in (0, 2)]
    student = {key: array[None] if key in HEAD_KEYS else array for key, array in weights.items()}

    def record_update(trainer, pixels, targets, head_indices):
        updates.append((pixels[:, -1, 0, 0], float(trainer.optimizer.learning_rate)))
        return (torch.zeros(()),)

    with (
        mock.patch("corl_agents.atari.student.get_matmul_dtype", return_value=torch.bfloat16),
        mock.patch.object(DistillationTrainer, "_update", record_update),
    ):
        trainer = DistillationTrainer(corl_agents.make(name, **options).config, make_atari_task(), games, student)
        trainer.train([Initialization(student, [1, 2])])
    batches, rates = zip(*updates, strict=True)
    return {
        "states": sorted(set(torch.cat(batches).int().tolist())),
        "batch_sizes": (batches[0].int() // 2).bincount().tolist(),
        "has_constant_rate": rates == pytest.approx([6.25e-4] * 20),
        "dtype": batches[0].dtype,
        "has_frame_basis": np.array_equal(trainer.params["conv0.weight"], weights["conv0.weight"]),
    }


DEFAULT_UPDATES = {
    "states": [1, 3],
    "batch_sizes": [8, 16],
    "has_constant_rate": False,
    "dtype": torch.bfloat16,
    "has_frame_basis": False,
}


@pytest.mark.parametrize(
    ("options", "expected_change"),
    [
        ({}, {}),
        ({"sampling": "uniform"}, {"states": [0, 1, 2, 3]}),
        ({"uneven_batch": False}, {"batch_sizes": [12, 12]}),
        ({"rate_decay": False}, {"has_constant_rate": True}),
        ({"bfloat16": False}, {"dtype": torch.float32}),
        ({"frame_differences": False}, {"has_frame_basis": True}),
    ],
)
def test_q_distill_with_one_option_off_changes_only_that_property_of_the_updates(options, expected_change):
    assert record_updates("q-distill", options) == DEFAULT_UPDATES | expected_change


def test_q_distill_paper_with_default_options_makes_the_updates_of_the_paper():
    assert record_updates("q-distill-paper", {}) == {
        "states": [0, 1, 2, 3],
        "batch_sizes": [16, 16],
        "has_constant_rate": True,
        "dtype": torch.float32,
        "has_frame_basis": True,
    }


def test_q_distill_paper_on_a_second_game_starts_from_the_first_teacher_with_no_trial(datasets):
    with (
        mock.patch.object(Adam, "step"),
        mock.patch.object(DistillationTrainer, "_run_trial", side_effect=AssertionError),
    ):
        _, memory = learn_pair(datasets, corl_agents.make("q-distill-paper"), 1)[-1]
    for name, expected in datasets[0].teacher_weights.items():
        np.testing.assert_array_equal(memory["student"][name].reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("errors", "max_steps", "expected_steps", "best_step"),
    [
        ([9, 5, 4.99, 4.98, 6, 6, 6], 60_000, 7_000, 4_000),  # Five validations with less than 1% of improvement.
        ([9, 9, 9, 9, 9, 8, 9, 9, 9, 9, 9], 60_000, 11_000, 6_000),  # An improvement resets the count.
        ([100, 99.4, 98.8, 99, 99, 99, 99, 99], 60_000, 8_000, 3_000),  # Small improvements accumulate.
        ([9, 8, 7], 2_500, 2_500, 2_500),
    ],
)
def test_train_until_plateau_with_given_errors_returns_the_best_weights(errors, max_steps, expected_steps, best_step):
    params = {"step": torch.tensor(0)}
    outcome = autoencoder.train_until_plateau(params, params["step"].add_, iter(errors).__next__, max_steps)
    assert outcome == ({"step": best_step}, min(errors), expected_steps)


def test_autoencoder_with_early_stopping_reports_the_error_of_frames_that_it_never_trained_on():
    frames, reports = np.full((20, 84, 84), 100, np.uint8), []
    frames[-2:] = np.random.default_rng(0).integers(80, 121, (2, 84, 84))
    task = replace(make_atari_task(steps=3), report_callback=lambda step, memory, metrics: reports.append(metrics))
    stored = loads(dumps(autoencoder.make_encoder(frames, task, early_stopping=True)(np.arange(20))))
    assert stored["codes"].shape == (20, 64)
    assert not stored["codes"][:-2].any()  # The training frames equal their mean, so every gradient is zero.
    expected_rmse = np.sqrt(np.square(autoencoder.decode_frames(stored)[-2:] - np.float32(frames[-2:])).mean())
    assert reports == [{"autoencoder_steps": 3, "autoencoder_rmse": pytest.approx(expected_rmse, rel=0.01)}]


@pytest.mark.parametrize(
    ("options", "capacity_bytes", "max_state_bytes"),
    [
        ({"codec": "raw", "keep": "latest", "heads": "per-game", "start": "teacher"}, 300_000, 84 * 84 * 4),
        ({"codec": "autoencoder", "loss": "mse"}, 500_000, 64 * 4 * 4),
        ({"codec": "zstd", "targets": "argmax"}, 2_000, 400),
    ],
)
def test_q_distill_buffer_with_a_small_budget_fills_it(datasets, options, capacity_bytes, max_state_bytes):
    agent, data = corl_agents.QDistill(**options), datasets[0]
    budget = Budget(memory_bytes(load_network(data.teacher_weights)), capacity_bytes)
    (first_task, first_memory), (last_task, memory) = learn_pair(datasets, agent, 4, budget)
    stored_states = state_buffer.unpack_states(memory["buffers"][0], CODECS[options["codec"]])
    assert 0 < len(stored_states) < len(data)  # The budget, and not the dataset, limits the buffer.
    assert first_task.budget_bytes - memory_bytes(first_memory) < max(0.01 * capacity_bytes, max_state_bytes)
    assert agent.policy(first_task, memory)(data.observations[:2]).shape == (2,)
    if options["codec"] == "raw":
        assert last_task.budget_bytes - memory_bytes(memory) < max_state_bytes
        np.testing.assert_array_equal(stored_states[:], data.observations[-len(stored_states) :])


def make_two_step_game(rewarded_action):
    """Return one episode for each of three actions. Only `rewarded_action` has a reward, in the second step."""
    frames = np.random.default_rng(rewarded_action).integers(0, 256, (3, 84, 84), dtype=np.uint8)
    step, actions = np.tile([0, 1], 3), np.repeat([0, 1, 2], 2)
    weights = init_network(3, torch.Generator().manual_seed(0))
    return Dataset(
        observations=FrameStacks(frames, step, step),
        actions=actions,
        rewards=np.float32(5) * ((step == 1) & (actions == rewarded_action)),
        next_observations=FrameStacks(frames, step + 1, step + 1),
        terminations=step == 1,
        truncations=np.zeros(6, bool),
        teacher_q=np.zeros((6, 3), np.float32),
        teacher_weights={name: tensor.numpy() for name, tensor in weights.items()},
    )


@pytest.mark.slow
def test_offline_dqn_after_two_games_learns_the_true_q_values_of_both():
    agent = corl_agents.make("offline-dqn", rate=3e-4, discount=0.5, target_every=25, batch_size=4)
    games, task, memory = [make_two_step_game(0), make_two_step_game(2)], make_task(steps=150), {}
    for index, game in enumerate(games):
        memory = agent.learn(replace(task, index=index), game, memory)
    values = [predict_q_values(load_network(memory["network"]), game.observations[:2]) for game in games]
    # Rewards are clipped to 1, and the second step is terminal.
    np.testing.assert_allclose(values, [[[0.5] * 3, [1, 0, 0]], [[0.5] * 3, [0, 0, 1]]], atol=0.1)


@pytest.mark.parametrize(
    ("name", "message"), [("oer", "vector observations"), ("q-distill", "plays Atari"), ("offline-dqn", "unlimited")]
)
def test_run_with_an_incompatible_agent_raises_usage_error_before_building_data(sequence, name, message):
    sequence = make_sequence("ant-dir", "E") if name == "q-distill" else sequence
    with pytest.raises(UsageError, match=message):
        run(corl_agents.make(name), sequence)
    assert not store.is_built(sequence[0].dataset_id)
