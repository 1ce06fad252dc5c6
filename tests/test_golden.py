"""Golden tests: the bytes of a small dataset per robot, and a short eager float32 run of each reference agent.

A change of rounding, speed or names must pass them. A change of method must raise the agent's `version`, after which
`python tests/test_golden.py` writes the values of each case that has none in `golden/NAME-vVERSION.json`. It never
overwrites stored values.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import itertools
import json
import os
import platform
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from golden.atari_data import ACTION_COUNT, make_atari_dataset
from support import make_small_sequence

import corl_agents
import corl_bench
from corl_agents.adam import Adam

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
PROJECTION_COUNT = 3
COMPRESSED_KEYS = {"bytes", "sizes", "marks"}
"""Memory entries that hold zstd's output, which depends on its version. The next task's weights cover their content."""

SELECTORS = ["mbes", "random", "coverage", "reward", "surprise", "match", "model"]
MECHANISMS = ["dbc", "bc", "gem", "agem"]
ALIASES = {"mbes+dbc": "oer", "random+bc": "er"}
UNLIMITED_AGENTS = {"multitask", "offline-dqn"}
SMALL_OPTIONS = {"mujoco": {"hidden": [16, 16], "batch_size": 32}, "atari": {"batch_size": 3}}
SMALL_OPTIONS["long"] = {"hidden": [16, 16], "bits": 32}  # Rounding to 16 bits would amplify a processor's differences.


@dataclass(frozen=True)
class Case:
    domain: str
    name: str
    options: dict = field(default_factory=dict)

    @property
    def key(self):
        return " ".join([self.domain, *(f"{name}={value}" for name, value in sorted(self.options.items()))])

    @property
    def tolerance(self):
        """For `compute_error`. Other rounding gave errors up to 2e-4 for `anchor`, 4e-5 on Atari and 1e-5 elsewhere."""
        return 1e-3 if self.domain == "atari" or self.name.startswith("anchor") else 1e-4

    def __str__(self):
        return f"{self.name} {self.key}"

    def make_agent(self):
        has_options = self.name != "compact-bc" and (self.domain, self.name) != ("atari", "separate")
        agent = corl_agents.make(self.name, **(SMALL_OPTIONS[self.domain] if has_options else {}), **self.options)
        return agent.configure_for_track("long") if self.domain == "long" else agent


PAIRINGS = [f"{selector}+{mechanism}" for selector in SELECTORS for mechanism in MECHANISMS]
CASES = [
    *(Case("mujoco", ALIASES.get(name, name)) for name in PAIRINGS),
    *(Case("mujoco", name) for name in ["anchor", "finetune", "separate", "multitask", "transition-replay"]),
    *(Case("mujoco", name) for name in ["ewc", "si", "packnet"]),
    Case("mujoco", "oer", {"stable": True}),
    Case("mujoco", "oer", {"distance": "q-feature"}),
    Case("mujoco", "oer", {"replay_weight": 0.3}),
    Case("mujoco", "oer", {"replay_weight": 3.0}),
    Case("mujoco", "oer", {"stored_actions": "logged"}),
    Case("mujoco", "separate", {"stable": True}),
    Case("mujoco", "finetune", {"polyak_rate": 0.5}),  # At the default rate, targets hardly move in 12 steps.
    Case("mujoco", "anchor", {"noise": 0.0}),
    Case("mujoco", "anchor", {"states": 20}),
    Case("mujoco", "ewc", {"strength": 100.0}),
    Case("mujoco", "si", {"strength": 10.0}),
    Case("mujoco", "packnet", {"prune_share": 0.5}),
    Case("mujoco", "compact-bc", {"max_width": 16}),
    *(Case("long", name) for name in ["anchor-shared", "anchor", "oer", "er", "finetune", "ewc", "packnet"]),
    *(Case("long", name) for name in ["separate", "multitask"]),
    Case("long", "compact-bc", {"max_width": 16}),
    *(Case("atari", name) for name in ["q-distill", "finetune", "separate", "offline-dqn"]),
    Case("atari", "q-distill", {"codec": "raw"}),
    Case("atari", "q-distill", {"codec": "autoencoder"}),
    Case("atari", "q-distill", {"loss": "mse"}),
    Case("atari", "q-distill", {"loss": "bce"}),
    Case("atari", "q-distill", {"targets": "argmax"}),
    Case("atari", "q-distill", {"keep": "latest"}),
    Case("atari", "q-distill", {"heads": "per-game", "start": "teacher"}),
    Case("atari", "q-distill-paper"),
    Case("atari", "q-distill-paper", {"codec": "autoencoder"}),
    Case("atari", "offline-dqn", {"target_every": 5}),
]


@functools.cache
def make_vector_dataset(seed):
    """Twelve 20-step episodes of a random linear system with 5 states and 2 actions. Every third one terminates."""
    rng = np.random.default_rng(seed)
    gain, control = rng.standard_normal((5, 2)), rng.standard_normal((2, 5))
    states, actions = np.empty((12, 21, 5)), np.empty((12, 20, 2))
    states[:, 0] = rng.normal(seed, 1, (12, 5))
    for step in range(20):
        actions[:, step] = np.tanh(0.5 * states[:, step] @ gain + rng.normal(0, 0.5, (12, 2)))
        states[:, step + 1] = 0.8 * states[:, step] + 0.3 * actions[:, step] @ control + rng.normal(0, 0.3, (12, 5))
    episodes, steps = np.divmod(np.arange(240), 20)
    return corl_bench.Dataset(
        observations=np.float32(states[:, :-1].reshape(240, 5)),
        actions=np.float32(actions.reshape(240, 2)),
        rewards=np.float32(states[:, 1:, 0] - actions[..., 0] ** 2).reshape(240),
        next_observations=np.float32(states[:, 1:].reshape(240, 5)),
        terminations=(steps == 19) & (episodes % 3 == 0),
        truncations=(steps == 19) & (episodes % 3 != 0),
    )


def make_workload(case):
    """Each task with its dataset. MuJoCo has three, since GEM equals A-GEM until there are two old tasks."""
    if case.domain != "atari":
        datasets = [make_vector_dataset(seed) for seed in range(3)]
        spaces = gymnasium.spaces.Box(-np.inf, np.inf, (5,)), gymnasium.spaces.Box(-1, 1, (2,))
        steps, budget = 12, corl_bench.Budget(128 * 1024, 50 * 53)  # 50 transitions of 53 bytes per task.
    else:
        datasets = [make_atari_dataset(seed) for seed in range(2)]
        spaces = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8), gymnasium.spaces.Discrete(ACTION_COUNT)
        steps = 20  # The fewest that give each start a trial.
        buffer_bytes = 2**20 if case.options.get("codec") == "autoencoder" else 200_000  # 28 of the 52 frames.
        budget = corl_bench.Budget(corl_bench.memory_bytes(datasets[0].teacher_weights), buffer_bytes)
    if case.name in UNLIMITED_AGENTS:
        budget = corl_bench.Budget(2**63 - 1, 0)
    shared = {"num_tasks": len(datasets), "observation_space": spaces[0], "action_space": spaces[1], "budget": budget}
    return [(corl_bench.Task(index=i, steps=steps, seed=100 + i, **shared), data) for i, data in enumerate(datasets)]


def convert_to_numpy(value):
    """A memory as the next task receives it."""
    if isinstance(value, dict):
        return {key: convert_to_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(convert_to_numpy, value))
    return value.numpy(force=True).copy() if isinstance(value, torch.Tensor) else value


def iterate_arrays(value, path=""):
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in COMPRESSED_KEYS:
                yield from iterate_arrays(item, f"{path}/{key}")
    else:
        array = np.asarray(value, np.float64)
        # A softmax ignores the dueling head's value output, so Adam moves that row by rounding errors alone.
        yield path[1:], array[:, 1:] if "/student/head." in path else array


def summarize_array(path, array):
    """[size, root mean square, *random projections]. A projection's error estimates the RMS error of the entries."""
    directions = np.random.default_rng(zlib.crc32(path.encode())).standard_normal((PROJECTION_COUNT, array.size))
    statistics = np.r_[np.linalg.norm(array), directions @ array.ravel()] / np.sqrt(array.size)
    return [array.size, *(float(f"{value:.7g}") for value in statistics)]


def offset_stored_actions(memory):
    """Stored actions equal the incoming policy's, so the first replay gradient would be rounding error alone.

    Adam and GEM normalise that gradient to full size. The offset makes it the same on every processor.
    """
    for buffer in memory.get("replay", {}).values():
        if "actions" in buffer:
            buffer["actions"] *= np.float32(0.95)
    return memory


@contextlib.contextmanager
def suppress_processor_differences():
    """Turns off bfloat16, for which the Atari agents have no option, and zeroes gradients that are rounding error.

    `anchor` labels its states with the incoming policy, so its first replay gradients are zero up to rounding.
    """
    adam_step = Adam.step

    def step_without_noise(optimizer, grads):
        return adam_step(optimizer, {name: grad * (grad.abs().max() > 1e-6) for name, grad in grads.items()})

    with (
        mock.patch("torch.cpu.get_capabilities", return_value={**torch.cpu.get_capabilities(), "avx512_bf16": False}),
        mock.patch.object(Adam, "step", step_without_noise),
    ):
        yield


def run_workload(agent, workload):
    """The summary of each array of the final memory, and of the final policy's actions on each task."""
    memory = {}
    with suppress_processor_differences():
        for task, data in workload:
            memory = convert_to_numpy(agent.learn(task, data, offset_stored_actions(memory)))
        actions = [convert_to_numpy(agent.policy(task, memory)(data.observations[:16])) for task, data in workload]
    return {
        path: summarize_array(path, array) for path, array in iterate_arrays({"memory": memory, "actions": actions})
    }


def compute_error(actual, expected):
    """The largest relative error between two summaries, or infinity if they are of different arrays."""
    if {path: row[0] for path, row in actual.items()} != {path: row[0] for path, row in expected.items()}:
        return np.inf
    return np.max([np.abs(np.subtract(actual[path], row)).max() / (row[1] + 1e-12) for path, row in expected.items()])


def get_golden_path(case):
    return GOLDEN_DIRECTORY / f"{case.name}-v{getattr(case.make_agent(), 'version', 1)}.json"


def load_summaries(path):
    return json.loads(path.read_text()) if path.exists() else {}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reference_agent_at_its_version_matches_stored_values(case):
    path = get_golden_path(case)
    expected = load_summaries(path).get(case.key)
    assert expected is not None, f"{path.name} has no values for {case.key!r}. Run `python tests/test_golden.py`."
    error = compute_error(run_workload(case.make_agent(), make_workload(case)), expected)
    assert error < case.tolerance, f"{case} differs from {path.name}. If the method changed, raise `version`."


def test_stored_values_of_different_cases_differ_by_more_than_the_tolerance():
    summaries = [(case, load_summaries(get_golden_path(case))[case.key]) for case in CASES]
    for (case, summary), (other_case, other_summary) in itertools.combinations(summaries, 2):
        assert compute_error(summary, other_summary) > 5 * case.tolerance, f"{case} and {other_case}"


def test_every_registered_reference_agent_has_a_golden_case():
    (entry_point,) = importlib.metadata.entry_points(group="corl_bench.agents", name="reference")
    assert {corl_agents.make(name).name for name in entry_point.load()} <= {case.name for case in CASES}


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="Other architectures round differently.")
@pytest.mark.parametrize("name", ["ant-dir", "walker-par", "cheetah-vel"])
def test_small_dataset_built_on_x86_64_has_the_stored_hash(name):
    task = make_small_sequence(name, "M-R")[0]
    task.load_dataset()
    content = Path(os.environ["MINARI_DATASETS_PATH"], task.dataset_id, "episodes.safetensors").read_bytes()
    expected = json.loads((GOLDEN_DIRECTORY / "datasets.json").read_text())
    assert hashlib.sha256(content).hexdigest() == expected[task.dataset_id]


def write_missing_values():
    added = defaultdict(dict)
    for case in CASES:
        if case.key not in load_summaries(path := get_golden_path(case)):
            added[path][case.key] = run_workload(case.make_agent(), make_workload(case))
    for path, summaries in added.items():
        blocks = [
            f'"{key}": {{\n' + ",\n".join(f' "{name}": {json.dumps(row)}' for name, row in summary.items()) + "\n}"
            for key, summary in (load_summaries(path) | summaries).items()
        ]
        path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
        print(f"{path.name}: added {', '.join(summaries)}")


if __name__ == "__main__":
    write_missing_values()
