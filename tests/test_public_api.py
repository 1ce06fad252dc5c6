"""Every name, command and option that the docs and examples of release 0.1.0 show keeps its spelling and import path.

This module uses documented names only, so a refactoring must pass it unchanged. test_docs.py runs the docs' code.
"""

import ast
import contextlib
import csv
import dataclasses
import importlib
import importlib.metadata
import inspect
import io
import json
import pkgutil
import re
import runpy
import subprocess
import sys
from concurrent.futures import Executor, Future
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import corl_agents
import corl_bench

ROOT = Path(__file__).parents[1]
SHIPPED_TABLE = ROOT / "leaderboard/results/cheetah-vel-v0/M-R"

PUBLIC_NAMES = {
    "corl_bench": """Agent AgentError Batch Budget BudgetExceeded CorlError Dataset DatasetError Memory Policy
        ReplayBuffer Result SavedRun SimulationError StorageError Task TaskSequence TaskSpec UsageError aggregate
        check_agent custom_sequence leaderboard make_sequence memory_bytes run sweep""",
    "corl_bench.errors": "unknown_name",
    "corl_bench.report": "write_report",
    "corl_agents": "OER Anchor Continual QDistill Separate make",
    "corl_agents.adam": "Adam",
    "corl_agents.atari.dueling": "shapes",
    "corl_agents.backbones": "Backbone Learner",
    "corl_agents.guards": "Guard Mechanism",
    "corl_agents.learned": "LearnedTask Selector",
    "corl_agents.mechanisms": "DualCloning",
    "corl_agents.networks": "clone init_mlp mlp polyak q_values",
    "corl_datasets.atari.publishing": "pair_from_teachers",
}

# The parameters that the docs pass by position, in order, and those that they pass by keyword.
SIGNATURES = {
    "corl_bench:run": ("agent sequence", "seed steps episodes budget out curves device timeout isolate progress"),
    "corl_bench:make_sequence": ("name quality", "quality order"),
    "corl_bench:custom_sequence": ("name tasks quality", "version steps episodes normalized rows sac_updates"),
    "corl_bench:check_agent": ("agent", ""),
    "corl_bench:leaderboard": ("path_or_results format", "path_or_results format reference"),
    "corl_bench:aggregate": ("path_or_results", "reference"),
    "corl_bench:sweep": ("plan", "out executor"),
    "corl_bench:memory_bytes": ("memory", ""),
    "corl_bench:Budget": ("base per_task", "base per_task"),
    "corl_bench:Result.load": ("path", ""),
    "corl_bench:SavedRun": ("folder agent sequence", "folder agent sequence"),
    "corl_bench:SavedRun.policy": ("self task", "task"),
    "corl_bench:SavedRun.evaluate": ("self", "episodes seed"),
    "corl_bench:SavedRun.record": ("self path task", "path task"),
    "corl_bench:Task.report": ("self step memory", "step memory any_metric"),
    "corl_bench:Dataset.sample": ("self size rng", "size rng"),
    "corl_bench:ReplayBuffer.from_memory": ("memory capacity_bytes", "capacity_bytes"),
    "corl_bench:ReplayBuffer.add": ("self task columns rows", "columns rows"),
    "corl_bench:ReplayBuffer.add_reservoir": ("self task columns rng", ""),
    "corl_bench.errors:unknown_name": ("kind name known", ""),
    "corl_bench.report:write_report": ("path out", "out"),
    "corl_agents:Continual": ("mechanism selector backbone", "mechanism selector backbone name replay_weight"),
    "corl_agents.networks:init_mlp": ("sizes rng", "members"),
    "corl_datasets.atari.publishing:pair_from_teachers": ("teachers", "quality"),
}

COMMANDS = {
    "run": "--agent --sequence --quality -o --order --budget --curves --device --seed --steps --episodes --out",
    "check": "-o",
    "leaderboard": "--reference --format",
    "report": "--reference --out",
    "replay": "--episodes --seed --task --gif --agent -o --sequence",
    "sweep": "--dry-run --jobs --out --shard --scheduler",
    "validate": "",
    "list": "",
    "datasets list": "",
    "datasets build": "--quality",
    "datasets verify": "--quality",
    "datasets export": "--quality --to",
    "datasets import": "",
}

SELECTORS = ["mbes", "random", "coverage", "reward", "surprise", "match", "model"]
PAIRINGS = [f"{selector}+{mechanism}" for selector in SELECTORS for mechanism in ["dbc", "bc", "gem", "agem"]]
MUJOCO_AGENTS = [
    "oer",
    "er",
    "anchor",
    "transition-replay",
    "ewc",
    "si",
    "packnet",
    "finetune",
    "separate",
    "multitask",
]
NOT_ANCHOR = [name for name in MUJOCO_AGENTS if name != "anchor"]
UNSPECIFIED = object()

# (agents, option, documented default, other values). UNSPECIFIED is a default that depends on other settings.
OPTIONS = [
    (MUJOCO_AGENTS, "hidden", [128, 128], [[64]]),
    (["oer", "er", "anchor", "ewc", "multitask"], "batch_size", 256, [64]),
    (["oer", "er"], "replay_batch_size", UNSPECIFIED, [64]),
    (["anchor"], "replay_batch_size", 128, [64]),
    (MUJOCO_AGENTS, "actor_rate", 0.003, [0.01]),
    (MUJOCO_AGENTS, "critic_rate", 0.001, [0.01]),
    (MUJOCO_AGENTS, "alpha", UNSPECIFIED, [1.5]),
    (MUJOCO_AGENTS, "discount", 0.99, [0.9]),
    (MUJOCO_AGENTS, "polyak_rate", 0.005, [0.01]),
    (MUJOCO_AGENTS, "target_noise", 0.2, [0.1]),
    (MUJOCO_AGENTS, "target_noise_clip", 0.5, [0.1]),
    (NOT_ANCHOR, "stable", False, [True]),
    (MUJOCO_AGENTS, "best_share", 0.4, [0.5]),
    (MUJOCO_AGENTS, "max_shift", 0.65, [0.5]),
    (MUJOCO_AGENTS, "bfloat16", True, [False]),
    (["oer", "er", "transition-replay"], "buffer_rows", UNSPECIFIED, [500]),
    (["oer", "er"], "stored_actions", "policy", ["logged"]),
    (["oer", "er", "transition-replay"], "replay_weight", 1, [0.3]),
    (["anchor"], "replay_weight", 3, [0.3]),
    (["oer", "mbes+gem"], "variance_gate", 2, [1.5]),
    (["oer", "mbes+gem"], "distance", "state", ["q-feature"]),
    (["coverage+dbc"], "radius", UNSPECIFIED, [0.5]),
    (["anchor"], "states", 50, [2_000]),
    (["anchor"], "noise", 0.8, [0.0]),
    (["ewc", "si"], "strength", 1, [0.1]),
    (["si"], "damping", 0.1, [0.5]),
    (["packnet"], "prune_share", 0.9, [0.5]),
    (["packnet"], "prune_at", 0.7, [0.5]),
    (["q-distill"], "loss", "kl", ["mse", "bce"]),
    (["q-distill"], "targets", "softmax", ["argmax"]),
    (["q-distill"], "temperature", 0.05, [0.5]),
    (["q-distill"], "keep", "reservoir", ["latest"]),
    (["q-distill"], "codec", "zstd", ["raw", "autoencoder"]),
    (["q-distill"], "heads", "shared", ["per-game"]),
    (["q-distill"], "start", "better", ["student", "teacher"]),
    (["q-distill"], "batch_size", 12, [24]),
    (["q-distill"], "rate", 0.000625, [0.01]),
    (["offline-dqn"], "batch_size", UNSPECIFIED, [24]),
    (["offline-dqn"], "rate", UNSPECIFIED, [0.01]),
    (["offline-dqn"], "discount", UNSPECIFIED, [0.5]),
    (["offline-dqn"], "target_every", UNSPECIFIED, [7]),
]

TABLE_COLUMNS = """rank agent sequence sequence_version quality budget steps episodes seeds per bwt normalized_per
    normalized_bwt learned per_low per_high bwt_low bwt_high normalized_per_low normalized_per_high forward_transfer
    memory_bytes lead_is_noise has_other_data random_per do_nothing_per behaviour_per expert_per"""


def run_command(monkeypatch, main, *arguments):
    """The standard output of a command line that must succeed."""
    monkeypatch.setattr("sys.argv", ["corl-bench", *map(str, arguments)])
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 0
    return output.getvalue()


def find_options(help_text):
    """The options that a help text lists, without those that its descriptions mention."""
    plain_text = re.sub(r"\x1b\[[\d;]*m", "", help_text)
    declarations = re.findall(r"^[│* ]{1,6}(-[\w-]+(?:, -[\w-]+)*)", plain_text, re.MULTILINE)
    return {option for declaration in declarations for option in declaration.split(", ")}


@pytest.fixture(scope="module")
def main():
    (entry_point,) = importlib.metadata.entry_points(group="console_scripts", name="corl-bench")
    return entry_point.load()


@pytest.fixture(scope="module")
def shipped_result():
    return corl_bench.Result.load(min(SHIPPED_TABLE.glob("finetune-*/seed-0/result.json")))


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_documented_module_exports_its_documented_names(module):
    imported = importlib.import_module(module)
    assert [name for name in PUBLIC_NAMES[module].split() if not hasattr(imported, name)] == []


@pytest.mark.parametrize("target", SIGNATURES)
def test_documented_callable_accepts_its_documented_arguments(target):
    signature = inspect.signature(pkgutil.resolve_name(target))
    positional, keywords = (names.split() for names in SIGNATURES[target])
    bound = signature.bind(*positional)
    assert all(bound.arguments[name] == name for name in set(positional) & set(keywords))
    signature.bind_partial(**dict.fromkeys(keywords))


def test_run_signature_has_the_documented_defaults():
    expected = {"seed": 0, "out": None, "curves": False, "device": "cpu", "timeout": None, "isolate": True}
    parameters = inspect.signature(corl_bench.run).parameters
    assert {name: parameters[name].default for name in [*expected, "progress"]} == {**expected, "progress": True}


@pytest.mark.parametrize(
    "name",
    ["UsageError", "AgentError", "BudgetExceeded", "EnvError", "SimulationError", "DatasetError", "StorageError"],
)
def test_documented_error_derives_from_corl_error(name):
    assert issubclass(getattr(corl_bench, name), corl_bench.CorlError)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_lists_the_documented_options(command, main, monkeypatch):
    help_text = run_command(monkeypatch, main, *command.split(), "--help")
    assert {"--help", *COMMANDS[command].split()} <= find_options(help_text)


def test_retraining_command_help_lists_the_documented_options(monkeypatch):
    help_text = run_command(monkeypatch, lambda: runpy.run_module("corl_datasets", run_name="__main__"), "--help")
    assert {"--out", "--steps", "--start"} <= find_options(help_text)


def test_sweep_file_with_every_documented_key_expands_to_its_grid(main, monkeypatch, tmp_path):
    (tmp_path / "sweep.toml").write_text("""
        sequences = ["cheetah-vel"]
        qualities = ["M-R"]
        budgets = ["1k", "200000+100000"]
        seeds = [0, 1]
        steps = 10
        episodes = 2
        curves = 2
        device = "cpu"
        timeout = 60
        out = "output"

        [[agents]]
        agent = "oer"
        options = { buffer_rows = 500 }
        vary = { replay_weight = [0.3, 3] }

        [[agents]]
        agent = "multitask"
        budgets = ["unlimited"]
    """)
    output = run_command(monkeypatch, main, "sweep", tmp_path / "sweep.toml", "--dry-run")
    assert (output.count("oer["), output.count("multitask on")) == (8, 2)


@pytest.mark.parametrize("name", [*MUJOCO_AGENTS, *PAIRINGS, "q-distill", "offline-dqn"])
def test_make_with_a_documented_name_returns_that_agent(name):
    agent = corl_agents.make(name)
    assert agent.name == {"mbes+dbc": "oer", "random+bc": "er"}.get(name, name)
    assert callable(agent.learn) and callable(agent.policy)


@pytest.mark.parametrize(("names", "option", "default", "values"), OPTIONS, ids=[row[1] for row in OPTIONS])
def test_agent_name_shows_an_option_only_if_it_differs_from_the_documented_default(names, option, default, values):
    for name in names:
        if default is not UNSPECIFIED:
            assert corl_agents.make(name, **{option: default}).name == name
        for value in values:
            assert corl_agents.make(name, **{option: value}).name.startswith(f"{name}[{option}=")


def test_agent_name_with_several_options_has_the_documented_format():
    agent = corl_agents.make("reward+dbc", replay_weight=0.3, buffer_rows=500)
    assert agent.name == "reward+dbc[buffer_rows=500, replay_weight=0.3]"
    assert corl_agents.make("oer", stable=True, compile=False).name == "oer[stable=True]"


def test_agent_classes_without_options_have_the_registered_names():
    classes = [corl_agents.OER, corl_agents.Anchor, corl_agents.Separate, corl_agents.QDistill]
    assert [agent_class().name for agent_class in classes] == ["oer", "anchor", "separate", "q-distill"]


def test_continual_with_documented_parts_calls_their_documented_members():
    from corl_agents.adam import Adam
    from corl_agents.guards import Guard
    from corl_agents.networks import clone, init_mlp, mlp, polyak, q_values

    calls = set()

    def select_latest(learned, capacity):
        calls.add("selector")
        return np.arange(len(learned.data))[-capacity:]

    class ReplayGuard(Guard):
        def penalty(self, trained, replay):
            calls.add("penalty")
            return replay.errors(trained).mean()

        def adjust(self, grads, replay):
            calls.add("adjust")
            return grads

    @dataclasses.dataclass
    class Mechanism:
        strength: float = 1.0

        def start(self, start):
            calls.add(f"strength={self.strength}")
            return ReplayGuard(start.policy)

    class Backbone:
        def start(self, actor, sizes, rng):
            self.critics = Adam(init_mlp((sizes[0] + sizes[1], *sizes[2:], 1), rng, members=2), 1e-3)
            self.value = init_mlp((sizes[0], *sizes[2:], 1), rng)
            self.targets = clone(self.critics.params)
            return self

        def update_critic(self, batch, noise):
            calls.add("update_critic")
            self.critics.step(clone(self.critics.params))
            target = batch.rewards + (1 - batch.terminations) * mlp(self.value, batch.next_observations)[0, :, 0]
            return (q_values(self.targets, batch.observations, batch.actions) - target).square().mean()

        def actor_loss(self, actions, batch):
            calls.add("actor_loss")
            return (actions - batch.actions).square().mean()

        def end_round(self, actor):
            calls.add("end_round")
            polyak(self.targets, self.critics.params, 0.01)

    agent = corl_agents.Continual(Mechanism(), select_latest, Backbone(), name="own", strength=2.0, hidden=[4])
    space, rows = gymnasium.spaces.Box(-1, 1, (2,)), np.eye(2, dtype=np.float32)
    settings = {"steps": 2, "seed": 0, "budget": corl_bench.Budget(10**6, 10**3)}
    task = corl_bench.Task(index=0, num_tasks=1, observation_space=space, action_space=space, **settings)
    agent.learn(task, corl_bench.Dataset(rows, rows, rows[0], rows, rows[0] > 1, rows[1] > 0), {})
    assert calls == {"selector", "penalty", "adjust", "strength=2.0", "update_critic", "actor_loss", "end_round"}


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("numpy_agent.py", ["Ridge"]),
        ("torch_agent.py", ["Cloner"]),
        ("jax_agent.py", ["JaxCloner"]),
        ("decision_transformer.py", ["DecisionTransformer"]),
        ("d3rlpy_agent.py", ["D3rlpy"]),
        ("own_parts.py", ["IQL", "own_selector", "all_three"]),
    ],
)
def test_example_file_defines_its_documented_names(file, names):
    tree = ast.parse((ROOT / "agents/examples" / file).read_text())
    assert set(names) <= {node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def test_entry_point_group_for_agents_registers_a_users_package(tmp_path):
    (tmp_path / "my_package.py").write_text("class MyAgent:\n    pass\n")
    metadata = tmp_path / "my_package-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[corl_bench.agents]\nmy-agent = my_package:MyAgent\n")
    (entry_point,) = importlib.metadata.entry_points(group="console_scripts", name="corl-bench")
    script = f"import pkgutil; pkgutil.resolve_name({entry_point.value!r})()"
    assert "my-agent" in subprocess.check_output([sys.executable, "-c", script, "list"], cwd=tmp_path, text=True)


def test_task_and_dataset_given_to_learn_have_the_documented_members(sequence, tmp_path):
    class Inspector:
        name = "inspector"

        def validate(self, task):
            assert task.num_tasks == len(sequence)

        def learn(self, task, data, memory):
            assert (task.observation_space.shape, task.action_space.shape) == ((20,), (6,))
            assert (task.steps, task.device, type(task.seed)) == (2, "cpu", int)
            assert task.budget_bytes == task.budget.base + (task.index + 1) * task.budget.per_task
            columns = ["observations", "actions", "rewards", "next_observations", "terminations", "truncations"]
            for batch in (data[:3], data.sample(3, np.random.default_rng(task.seed))):
                assert isinstance(batch, corl_bench.Batch)
                assert [len(getattr(batch, name)) for name in columns] == [len(column) for column in batch] == [3] * 6
            assert [len(getattr(data, name)) for name in columns] == [len(data)] * 6
            assert data.episode_bounds.shape == (len(data.episode_returns), 2)
            assert data.teacher_q is None and data.teacher_weights is None
            task.report(1, memory, loss=0.5)
            return {}

        def policy(self, task, memory):
            return lambda observations: np.zeros((len(observations), 6))

    corl_bench.run(Inspector(), sequence, steps=2, episodes=1, out=tmp_path, isolate=False, progress=False)
    (run_directory,) = tmp_path.glob("cheetah-vel-v0/M-R/inspector-*/seed-0")
    for pattern in ("result.json", "memory-*.safetensors", "log-*.jsonl"):
        assert list(run_directory.glob(pattern)), pattern
    assert json.loads((run_directory / "result.json").read_text())["format"] == "corl-bench/result"


def test_replay_buffer_round_trip_through_memory_keeps_the_documented_columns():
    rng, columns = np.random.default_rng(0), {"states": np.ones((100, 4), np.float32)}
    buffer = corl_bench.ReplayBuffer.from_memory(None, capacity_bytes=320)
    buffer.add_reservoir(0, columns, rng)
    buffer.add(1, columns, [0, 1])
    restored = corl_bench.ReplayBuffer.from_memory(buffer.to_memory(), 320)
    assert (len(restored), corl_bench.memory_bytes(restored.to_memory())) == (12, 192)
    assert set(restored.sample(4, rng)) == {"states", "task"}


@pytest.mark.parametrize(
    ("names", "task_count", "qualities"),
    [
        (["ant-dir", "walker-par", "cheetah-vel"], 5, ["M", "M-R", "E", "m-r", "MR", "medium-random"]),
        (["pong-upndown", "atlantis-breakout", "demonattack-upndown"], 2, ["M", "M-R"]),
    ],
)
def test_make_sequence_accepts_the_documented_names_and_qualities(names, task_count, qualities):
    assert {len(corl_bench.make_sequence(name, quality)) for name in names for quality in qualities} == {task_count}


def test_sequence_task_has_the_documented_members():
    task = corl_bench.make_sequence("ant-dir", quality="M-R", order=[4, 3, 2, 1, 0])[4]
    assert task.dataset_id == "corl_bench/ant-dir-0/medium-random-v0"
    assert task.make_env().observation_space.shape == (27,) and callable(task.load_dataset)


@pytest.mark.parametrize(
    ("name", "budgets"),
    [("cheetah-vel", ["0", "100", "1k", "10k", "unlimited"]), ("pong-upndown", ["1MiB", "32MiB", "1GiB", "unlimited"])],
)
def test_run_with_a_documented_budget_tier_passes_it_to_validate(name, budgets):
    caps = []

    class Rejecting:
        learn = policy = print

        def validate(self, task):
            raise corl_bench.UsageError(f"cap={task.budget_bytes}")

    for budget in budgets:
        with pytest.raises(corl_bench.UsageError, match="cap=") as error:
            corl_bench.run(Rejecting(), corl_bench.make_sequence(name), budget=budget, isolate=False)
        caps.append(int(re.search(r"cap=(\d+)", str(error.value))[1]))
    assert caps == sorted(set(caps))


def test_sequence_file_with_every_documented_key_loads(sequence, tmp_path):
    sequence[0].load_dataset()
    (tmp_path / "speeds.toml").write_text(f"""
        name = "speeds"
        version = 1
        steps = 10
        episodes = 2
        normalized = true
        rows = 1_000
        sac_updates = 10_000

        [[tasks]]
        env = "corl_bench/CheetahVel-v0"
        kwargs = {{ velocity = 2.0 }}

        [[tasks]]
        dataset = "{sequence[0].dataset_id}"
        env = "corl_bench/CheetahVel-v0"
        random = -400
        expert = -30
    """)
    own_sequence = corl_bench.make_sequence(tmp_path / "speeds.toml", "M-R")
    assert len(own_sequence) == 2 and own_sequence[1].dataset_id == sequence[0].dataset_id


@pytest.mark.parametrize(
    ("env_id", "arguments", "shape"),
    [
        ("corl_bench/AntDir-v0", {"direction": 1.0}, (27,)),
        ("corl_bench/CheetahVel-v0", {"velocity": 1.5}, (20,)),
        (
            "corl_bench/WalkerPar-v0",
            {"mass": [1.1] * 7, "inertia": [1.1] * 7, "friction": [1.1] * 8, "damping": [1.1] * 9},
            (17,),
        ),
        ("corl_bench/Atari-v0", {"game": "breakout"}, (4, 84, 84)),
    ],
)
def test_registered_env_accepts_its_documented_arguments(env_id, arguments, shape):
    with contextlib.closing(gymnasium.make(env_id, render_mode="rgb_array", **arguments)) as env:
        assert env.observation_space.shape == shape
    with contextlib.closing(gymnasium.make_vec(env_id, 2, **arguments)) as envs:
        assert envs.observation_space.shape == (2, *shape)


def test_shipped_result_has_the_documented_metrics(shipped_result):
    returns = shipped_result.returns
    assert shipped_result.per == pytest.approx(returns[-1].mean())
    assert shipped_result.bwt == pytest.approx((returns.diagonal() - returns[-1])[:-1].mean())
    assert shipped_result.learned == pytest.approx(returns.diagonal().mean())
    assert 0 < shipped_result.normalized_bwt < 1 and 0 < shipped_result.normalized_per < 1
    assert shipped_result.memory_bytes > 0


def test_leaderboard_as_json_or_csv_has_the_released_columns(shipped_result):
    (record,) = json.loads(corl_bench.leaderboard([shipped_result], "json"))
    (row,) = csv.DictReader(io.StringIO(corl_bench.leaderboard([shipped_result], format="csv")))
    assert set(TABLE_COLUMNS.split()) <= record.keys() & row.keys()
    assert (record["agent"], record["per"]) == ("finetune", pytest.approx(shipped_result.per))


@pytest.mark.parametrize("table_format", ["terminal", "markdown", "latex"])
def test_leaderboard_in_a_text_format_has_the_documented_headings(shipped_result, table_format):
    table = corl_bench.leaderboard([shipped_result], table_format)
    headings = ["PER", "BWT"] if table_format == "latex" else ["PER", "BWT", "Norm. PER", "Learned", "Memory", "Time"]
    assert [text for text in ["finetune", *headings] if text not in table] == []


def test_aggregate_of_shipped_results_has_the_documented_members():
    comparison = corl_bench.aggregate([], reference=True)[0]
    best, second = comparison.agents[:2]
    assert best.iqm >= second.iqm and 0 <= best.improves_on[second.agent] <= 1
    assert best.interval is None or len(best.interval) == 2


def test_sweep_outcome_has_results_and_failures(sequence, tmp_path):
    agent = corl_agents.make("separate", hidden=[4])
    plan = {"agents": [agent], "sequences": [sequence], "steps": 2, "episodes": 1}

    class FailingExecutor(Executor):
        def submit(self, function, /, *arguments):
            future = Future()
            future.set_exception(OSError("worker lost"))
            return future

    outcome = corl_bench.sweep(plan, out=tmp_path, executor=FailingExecutor())
    assert outcome.results == [] and "worker lost" in str(outcome.failures)
