"""Small sequences and simple agents. Workers import this module, so it stays light."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import gymnasium
import numpy as np

import corl_bench

FAST_RUN_OPTIONS = {"steps": 10, "episodes": 2, "progress": False}


def make_small_source():
    from corl_datasets.mujoco.source import SacSource

    return SacSource(rows=1_000)


def make_small_sequence(name="cheetah-vel", quality="M-R", tasks=3):
    """The real tasks and behaviour policies, with 1,000 rows per dataset."""
    sequence = corl_bench.make_sequence(name, quality)
    small_tasks = [
        replace(task, dataset_id=task.dataset_id.replace("corl_bench/", "small/"), source_options={"rows": 1_000})
        for task in sequence.tasks[:tasks]
    ]
    return replace(sequence, tasks=tuple(small_tasks))


def make_task(observations=3, actions=2, *, index=0, num_tasks=3, steps=10, seed=0, budget=None, device="cpu"):
    spaces = gymnasium.spaces.Box(-np.inf, np.inf, (observations,)), gymnasium.spaces.Box(-1, 1, (actions,))
    return corl_bench.Task(index, num_tasks, *spaces, steps, seed, budget or corl_bench.Budget(10**6, 10**4), device)


def make_random_dataset(rows=400, observations=3, actions=2, *, length=20, seed=0):
    rng = np.random.default_rng(seed)
    states = rng.standard_normal((rows + 1, observations), dtype=np.float32)
    logged_actions = rng.uniform(-1, 1, (rows, actions)).astype(np.float32)
    truncations = np.arange(rows) % length == length - 1
    return corl_bench.Dataset(
        states[:-1],
        logged_actions,
        states[:-1, 0] + logged_actions[:, 0],
        states[1:],
        np.zeros(rows, bool),
        truncations,
    )


@dataclass
class Linear:
    """Least squares on a sample. Its result depends on the data, the seed and all earlier memory."""

    ridge: float = 1.0

    def learn(self, task, data, memory):
        batch = data.sample(200, np.random.default_rng(task.seed))
        x = batch.observations
        weights = np.linalg.solve(x.T @ x + self.ridge * np.eye(x.shape[1]), x.T @ batch.actions)
        for step in range(1, task.steps + 1):
            task.report(step, {"weights": weights * step / task.steps}, loss=1 / step)
        return {"weights": weights + 0.5 * memory.get("weights", 0) + np.random.normal(0, 0.01)}

    def policy(self, task, memory):
        return lambda observations: np.tanh(observations @ memory["weights"])


class HangingAgent(Linear):
    """Hangs in the third task if STALL_FILE is set, after writing its process id there."""

    def learn(self, task, data, memory):
        if task.index == 2 and "STALL_FILE" in os.environ:
            Path(os.environ["STALL_FILE"]).write_text(str(os.getpid()))
            time.sleep(600)
        return super().learn(task, data, memory)


def make_stub_agent(learn=lambda task, data, memory: {}, act=lambda observations: np.zeros((len(observations), 6))):
    class StubAgent:
        def learn(self, task, data, memory):
            return learn(task, data, memory)

        def policy(self, task, memory):
            return act

    return StubAgent()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def make_result(returns, name="agent", *, seed=0, config=None, memory_bytes=100, sequence="toy", **settings):
    """A result with one episode per evaluation. Random play scores 0 and the expert 10."""
    references = {"random": 0, "do_nothing": 1, "behaviour": 7, "expert": 10}
    tasks = [{"name": f"t{i}", "dataset_id": f"d{i}-v0", "references": references} for i in range(len(returns))]
    stage = {"memory_bytes": memory_bytes, "memory_sha256": "", "curve": [], "learn_seconds": 1, "seconds": 2}
    default_settings = {"steps": 10, "episodes": 1, "isolate": True, "device": "cpu", "curves": 0}
    return corl_bench.Result(
        agent={"name": name, "role": {"multitask": "joint", "separate": "independent"}.get(name)},
        sequence={"name": sequence, "version": 0, "quality": "M", "tasks": tasks},
        settings={"seed": seed, "budget": corl_bench.Budget(10**6, 0, "1k"), **default_settings, **settings},
        dataset_sha256=["0"] * len(returns),
        versions={},
        platform="",
        inputs={"agent": {"code": str(config)}},
        directory_hash=f"{config or 0:0>12}",
        stages=[{**stage, "episode_returns": [[value] for value in row]} for row in returns],
    )


@dataclass
class BatchLinear(HangingAgent):
    """`Linear` without its use of the global generator. The call for `faulty_seed`, a `Task.seed`, has a `fault`."""

    faulty_seed: int | None = None
    fault: str = ""

    def learn(self, task, data, memory):
        np.random.seed(task.seed)
        memory = super().learn(task, data, memory)
        fault = self.fault if task.seed == self.faulty_seed else None
        if fault == "exception":
            raise ValueError("diverged")
        padding = np.zeros(10**7 * (fault == "budget"))
        return {"weights": memory["weights"] * (np.nan if fault == "nan" else 1), "padding": padding}

    def learn_batch(self, tasks, data, memories):
        return [self.learn(*arguments) for arguments in zip(tasks, data, memories, strict=True)]
