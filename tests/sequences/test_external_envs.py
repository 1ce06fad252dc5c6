import importlib.util
import random
import sys
import threading
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from support import FAST_RUN_OPTIONS, make_stub_agent
from support.external import Line, collect_dataset, make_external_task

from corl_bench import DatasetError, EnvError, UsageError, custom_sequence, run
from corl_bench.sequences.evaluation import collect_episode_returns

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LARGE_SEEDS = [2**62 + index for index in range(4)]


@pytest.fixture(autouse=True)
def _isolate_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    gymnasium.register("TestLine-v0", "support.external:Line", max_episode_steps=5)
    yield
    for env_id in [env_id for env_id in gymnasium.registry if env_id.startswith("Test")]:
        del gymnasium.registry[env_id]


def register_env(entry_point, env_id="TestOther-v0", **options):
    gymnasium.register(env_id, entry_point, max_episode_steps=5, **options)
    return env_id


def collect_line(**kwargs):
    return collect_dataset(gymnasium.make("TestLine-v0", **kwargs))


def evaluate_zero_policy(task, seeds):
    return collect_episode_returns(task, lambda: lambda observations: np.zeros((len(observations), 1)), seeds)


@pytest.mark.parametrize("overrides", [{}, {"env": "TestLine-v0"}, {"env": "TestLine"}])
def test_external_env_has_stored_arguments_and_no_rendering(overrides):
    env = gymnasium.make("TestLine-v0", speed=2.0, goal=1.0, max_episode_steps=3, render_mode="human")
    keys = collect_dataset(gymnasium.wrappers.RecordEpisodeStatistics(env))
    task = make_external_task(keys, kwargs={"goal": -1.0}, **overrides)
    env = task.make_env()
    assert (env.unwrapped.speed, env.unwrapped.goal, env.spec.max_episode_steps, env.render_mode) == (2, -1, 3, None)
    assert len(task.load_dataset()) == 9


def test_external_env_with_stored_gymnasium_wrapper_applies_it():
    task = make_external_task(
        collect_dataset(gymnasium.wrappers.ReshapeObservation(gymnasium.make("TestLine-v0"), (1, 1)))
    )
    assert task.make_env().reset(seed=0)[0].tolist() == task.load_dataset().observations[0].tolist()


def test_external_env_with_other_stored_wrapper_applies_it_only_if_named(tmp_path, monkeypatch):
    class Doubled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    keys = collect_dataset(Doubled(gymnasium.make("TestLine-v0")))
    with pytest.raises(UsageError, match=r'never run implicitly. Set wrappers = \[".*:Doubled"\]'):
        make_external_task(keys, env="TestLine-v0")
    with pytest.raises(DatasetError, match="has the reward"):
        make_external_task(keys, wrappers=[]).load_dataset()
    monkeypatch.setattr(sys.modules["__main__"], "Doubled", Doubled, raising=False)
    assert len(make_external_task(keys, wrappers=["__main__:Doubled"]).load_dataset()) == 15


def test_external_env_whose_registration_conflicts_with_stored_argument_raises():
    env_id = register_env("support.external:Line", kwargs={"speed": 3.0})
    with pytest.raises(UsageError, match=r"TestLine-v0 with speed=2.0, but TestOther-v0 has speed=3.0"):
        make_external_task(collect_line(speed=2.0), env=env_id)


@pytest.mark.parametrize(("attribute", "message"), [("goal", "has the reward"), ("speed", "has the")])
def test_load_dataset_of_env_changed_after_construction_raises(attribute, message):
    env = gymnasium.make("TestLine-v0")
    setattr(env.unwrapped, attribute, 0.5)
    keys = collect_dataset(env)
    with pytest.raises(
        DatasetError, match=f"line-v0 disagrees with TestLine-v0: the first step of episode . {message}"
    ):
        make_external_task(keys).load_dataset()


def test_load_dataset_of_another_env_raises_unless_episodes_replay():
    class Other(Line):
        pass

    env_id, env = register_env(Other), gymnasium.make("TestLine-v0")
    assert len(make_external_task(collect_dataset(env), env=env_id).load_dataset()) == 15
    with pytest.raises(DatasetError, match="disagrees with TestOther-v0: the data was collected in 'TestLine-v0'"):
        make_external_task(collect_dataset(env, "external/unseeded-v0", store_seeds=False), env=env_id).load_dataset()


def test_load_dataset_with_other_bounds_or_longer_episodes_raises():
    class Wide(Line):
        action_space = Box(-2, 2, (1,), np.float32)

    keys = collect_dataset(gymnasium.wrappers.TimeLimit(Line(), 7))
    with pytest.raises(DatasetError, match=r"Box\(-1.0, 1.0.* in the data, and Box\(-2.0, 2.0.* in the env"):
        make_external_task(keys, env=register_env(Wide)).load_dataset()
    with pytest.raises(DatasetError, match="episode of 7 steps, and the env's max_episode_steps is 5"):
        make_external_task(keys, env="TestLine-v0").load_dataset()
    assert len(make_external_task(keys, env="TestLine-v0", kwargs={"max_episode_steps": 2}).load_dataset()) == 21


def test_load_dataset_of_env_with_unseeded_step_noise_is_accepted():
    class Noisy(Line):
        def step(self, action):
            return super().step(action + np.random.uniform(-0.5, 0.5))

    env_id = register_env(Noisy)
    assert len(make_external_task(collect_dataset(gymnasium.make(env_id)), env=env_id).load_dataset()) == 15


def test_dict_observations_with_another_key_order_are_flattened_alike_in_data_and_env():
    class Goal(Line):
        def __init__(self, keys=("position", "goal")):
            super().__init__(goal=3.0)
            self.observation_space = Dict([(key, Line.observation_space) for key in keys])

        def get_observation(self):
            return {"position": np.array([self.position]), "goal": np.array([self.goal])}

    keys = collect_dataset(gymnasium.wrappers.TimeLimit(Goal(("goal", "position")), 5))
    task = make_external_task(keys, env=register_env(Goal))
    data, env = task.load_dataset(), task.make_vector_env(1)
    observations = env.reset(seed=[0])[0]
    np.testing.assert_array_equal(observations, data.observations[:1], strict=True)
    assert (observations[0, 1], observations.dtype, env.single_observation_space.dtype) == (3, np.float32, np.float32)


def test_load_dataset_of_images_holds_each_frame_once():
    class Screen(Line):
        observation_space = Box(0, 255, (64, 64), np.uint8)

        def get_observation(self):
            return np.full((64, 64), int(100 + 10 * self.position), np.uint8)

    env_id = register_env(Screen)
    task = make_external_task(collect_dataset(gymnasium.make(env_id)), env=env_id)
    tracemalloc.start()
    data = task.load_dataset()
    held_bytes = sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size > 5 * 64 * 64)
    tracemalloc.stop()
    assert 15 * 64 * 64 <= held_bytes < 20 * 64 * 64
    env = task.make_env()
    env.reset(seed=1)
    np.testing.assert_array_equal(data[5:10].next_observations, [env.step(action)[0] for action in data.actions[5:10]])


class OwnGenerator(Line):
    def __init__(self, seed=None):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def draw_start(self):
        return self.rng.uniform(-1, 1)


class GlobalGenerators(Line):
    def draw_start(self):
        return np.random.uniform(-0.5, 0.5) + random.uniform(-0.5, 0.5)


class LegacySeeding(GlobalGenerators):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset()


@pytest.mark.parametrize(
    ("env_class", "kwargs"),
    [(OwnGenerator, {}), (OwnGenerator, {"seed": 0}), (GlobalGenerators, {}), (LegacySeeding, {})],
)
def test_env_that_ignores_reset_seed_gives_distinct_repeatable_episodes(env_class, kwargs):
    task = make_external_task(collect_line(), env=register_env(env_class), kwargs=kwargs)
    global_states = np.random.get_state()[1].tolist(), random.getstate()
    returns = evaluate_zero_policy(task, LARGE_SEEDS)
    assert len(set(returns)) == 4
    assert evaluate_zero_policy(task, LARGE_SEEDS[::-1]) == returns[::-1]
    assert (np.random.get_state()[1].tolist(), random.getstate()) == global_states


def test_env_that_cannot_be_seeded_raises_or_warns_if_not_strict():
    class Unseedable(Line):
        def draw_start(self):
            return random.SystemRandom().uniform(-1, 1)

    keys = {**collect_line(), "env": register_env(Unseedable)}
    with pytest.raises(EnvError, match=r"different episodes for the same reset\(seed=\)"):
        make_external_task(keys)
    with pytest.warns(UserWarning, match="scores include noise"):
        make_external_task(keys, strict=False)


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (lambda: 1 / 0, r"failed in step\(\) \(test_external_envs.py, line \d+, in <lambda>\): ZeroDivisionError"),
        (lambda: (np.array([np.nan]), 0), "returned observations that are not finite"),
        (lambda: (np.zeros(2), 0), r"returned observations of shape \(2,\)"),
        (lambda: (np.zeros(1), np.nan), "returned the reward nan"),
    ],
)
def test_run_with_env_fault_raises_env_error_without_traceback(outcome, message):
    class Faulty(Line):
        def step(self, action):
            return (*outcome(), False, False, {}) if action[0] == 1 else super().step(action)

    sequence = custom_sequence("faulty", [{**collect_line(), "env": register_env(Faulty)}])
    agent = make_stub_agent(act=lambda observations: np.ones((len(observations), 1)))
    with pytest.raises(EnvError, match=message) as error:
        run(agent, sequence, isolate=False, **FAST_RUN_OPTIONS)
    assert "TestOther-v0" in str(error.value)
    assert "Traceback" not in str(error.value)


def test_unregistered_or_unpicklable_env_raises_and_shows_the_fix():
    keys, lock = collect_line(), threading.Lock()
    with pytest.raises(UsageError, match="cannot be pickled"):
        make_external_task(keys, env=register_env(lambda: lock and Line()))
    del gymnasium.registry["TestLine-v0"]
    with pytest.raises(UsageError, match='env = "support:TestLine-v0"'):
        make_external_task(keys)


def test_sequence_file_imports_env_module_beside_it(tmp_path, cli):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "line_envs.py").write_text(
        'import gymnasium\ngymnasium.register("TestFile-v0", "support.external:Line")'
    )
    keys = f'dataset = "{collect_line()["dataset"]}"\nenv = "line_envs:TestFile-v0"'
    (tmp_path / "project" / "lines.toml").write_text(f"[[tasks]]\n{keys}")
    assert " ok " in cli("datasets", "verify", "project/lines.toml")[1]


@pytest.mark.slow
def test_run_with_env_that_only_this_process_can_import_gives_the_same_returns_in_workers(tmp_path, monkeypatch):
    """The entry point is in `__main__`, and makes by id an env from a module that was loaded by its path."""
    (tmp_path / "loaded_envs.py").write_text("from support.external import Line\nclass Inner(Line): pass")
    module_spec = importlib.util.spec_from_file_location("loaded_envs", tmp_path / "loaded_envs.py")
    monkeypatch.setitem(sys.modules, "loaded_envs", importlib.util.module_from_spec(module_spec))
    module_spec.loader.exec_module(sys.modules["loaded_envs"])
    register_env("loaded_envs:Inner", "TestInner-v0")
    monkeypatch.setattr(sys.modules["__main__"], "make_env", lambda: gymnasium.make("TestInner-v0"), raising=False)
    sequence = custom_sequence("script", [{**collect_line(), "env": register_env("__main__:make_env")}])
    agent = make_stub_agent(act=lambda observations: -observations / 2)
    isolated, in_process = (run(agent, sequence, isolate=isolate, **FAST_RUN_OPTIONS) for isolate in (True, False))
    assert isolated.stages[0].episode_returns == in_process.stages[0].episode_returns
