"""Checks in seconds that an agent follows the rules that a full run enforces."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from corl_bench.core import memory as memory_format
from corl_bench.core.agent import Agent
from corl_bench.core.budget import Budget
from corl_bench.core.memory import Memory
from corl_bench.envs.rollout import run_episodes
from corl_bench.errors import AgentError, BudgetExceeded, CorlError
from corl_bench.runs.error_hints import explain_agent_errors
from corl_bench.runs.jobs import MemoryFile
from corl_bench.runs.preloading import ForkServerPool
from corl_bench.runs.seeding import seed_global_generators
from corl_bench.runs.spec import RunSpec, SerializedAgent, resolve_settings
from corl_bench.sequences.factory import make_sequence
from corl_bench.sequences.spec import TaskSequence
from corl_bench.utils.formatting import format_bytes
from corl_bench.workers.job import Job, ProgressCallback
from corl_bench.workers.supervisor import run_isolated

_UPDATE_COUNT, _EPISODE_COUNT, _EPISODE_LENGTH, _TIMEOUT_SECONDS = 10, 3, 8, 300
_CHECKS = ("interface", "shapes", "budget", "determinism", "hidden state")
_NONDETERMINISM_MESSAGE = (
    "Two fresh processes gave different {}. Draw all randomness from task.seed, as in "
    "np.random.default_rng(task.seed); the clock and os.urandom prevent a run from repeating or resuming."
)
_HIDDEN_STATE_MESSAGE = (
    "{} depends on state that an earlier learn() left outside Memory: an attribute, a global or a file. "
    "A run does not keep that state. Return it from learn(), and read it from the memory argument."
)

Finding = tuple[bool, str]
"""Whether a check passed, and what was found or how to fix it."""


@dataclass
class CheckReport:
    """The outcome of `check_agent`. It is true if every check passed."""

    findings: dict[str, Finding] = field(default_factory=dict)
    """By the name of the check. A check that could not run is absent."""

    @property
    def passed(self) -> bool:
        return all(self.findings.get(check, (False,))[0] for check in _CHECKS)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = []
        for check in _CHECKS:
            passed, text = self.findings.get(check, (None, "Fix the failure above first."))
            lines.append(f"{ {True: 'ok', False: 'FAILED', None: 'skipped'}[passed]:8}{check:14}{text}")
        return "\n".join(lines)


@dataclass
class _CheckOutcome:
    memory_hashes: list[str] = field(default_factory=list)
    action_hashes: list[str] = field(default_factory=list)
    budget: Finding = (True, "")
    action_error: str | None = None


_JobRunner = Callable[[Job[_CheckOutcome]], _CheckOutcome]


def check_agent(
    agent: Agent, sequence: TaskSequence | None = None, *, budget: Budget | str | None = None, task_labels: bool = True
) -> CheckReport:
    """Train `agent` for ten steps per task on sample data, without building a dataset, and report on each check.

    Args:
        agent: The agent to check.
        sequence: The source of the spaces and the budget. The default is cheetah-vel.
        budget: A tier's name or a `Budget`. The default is the sequence's standard tier.
        task_labels: False passes `policy` a task whose `index` is None, as in `run`.
    """
    sequence, report = sequence or make_sequence("cheetah-vel"), CheckReport()
    settings = resolve_settings(sequence, steps=_UPDATE_COUNT, budget=budget, task_labels=task_labels)
    with tempfile.TemporaryDirectory(prefix="corl-bench-") as directory, ExitStack() as stack:
        first_memory_path = Path(directory, "memory.safetensors")
        try:
            spec = RunSpec(SerializedAgent.from_agent(agent, sequence.track), sequence, settings)
            spec.validate_agent()
            server = stack.enter_context(ForkServerPool()).get_server(spec)
            run_job: _JobRunner = partial(run_isolated, timeout=_TIMEOUT_SECONDS, fork_server=server)
            outcome = run_job(_SameProcessCheckJob(spec, len(sequence), first_memory_path))
        except CorlError as error:
            report.findings["interface"] = False, str(error)
            return report
        report.findings["interface"] = True, f"learn() ran on {len(sequence)} tasks and returned valid memory."
        report.findings["budget"] = outcome.budget
        report.findings["shapes"] = not outcome.action_error, outcome.action_error or "The policies' actions are valid."
        if not outcome.action_error:
            report.findings["determinism"] = _check_determinism(spec, outcome, run_job)
            if report.findings["determinism"][0]:
                report.findings["hidden state"] = _check_hidden_state(spec, outcome, first_memory_path, run_job)
    return report


def _check_determinism(spec: RunSpec, expected: _CheckOutcome, run_job: _JobRunner) -> Finding:
    repeated = run_job(_SameProcessCheckJob(spec, 1))
    if repeated.memory_hashes[0] != expected.memory_hashes[0]:
        return False, _NONDETERMINISM_MESSAGE.format("memories")
    if repeated.action_hashes[:1] != expected.action_hashes[:1]:
        return False, _NONDETERMINISM_MESSAGE.format("actions")
    return True, "The same seed gives the same memory and actions."


def _check_hidden_state(
    spec: RunSpec, expected: _CheckOutcome, first_memory_path: Path, run_job: _JobRunner
) -> Finding:
    job = _FreshProcessCheckJob(spec, MemoryFile(first_memory_path, expected.memory_hashes[0]))
    try:
        actual = run_job(job)
    except AgentError as error:
        return False, f"{_HIDDEN_STATE_MESSAGE.format('The agent')}\n{error}"
    if actual.action_hashes != expected.action_hashes[:1]:
        return False, _HIDDEN_STATE_MESSAGE.format("policy()")
    if actual.memory_hashes != expected.memory_hashes[1:2]:
        return False, _HIDDEN_STATE_MESSAGE.format("learn()")
    return True, "Memory alone carries what was learned."


@dataclass(frozen=True)
class _SameProcessCheckJob:
    """Trains one agent object on several tasks in one process, where hidden state would persist."""

    spec: RunSpec
    task_count: int
    first_memory_path: Path | None = None
    activity = "being checked"

    def __call__(self, progress: ProgressCallback) -> _CheckOutcome:
        spec, content, outcome = self.spec, memory_format.dumps({}), _CheckOutcome()
        with explain_agent_errors(self.activity):
            agent = _load_seeded_agent(spec)
        for index in range(self.task_count):
            memory = _learn_sample_data(spec, agent, index, memory_format.loads(content))
            if outcome.budget[0]:
                outcome.budget = _check_budget(spec, memory, index)
            content = memory_format.dumps(memory)
            outcome.memory_hashes.append(hashlib.sha256(content).hexdigest())
            if self.first_memory_path and index == 0:
                self.first_memory_path.write_bytes(content)
            try:
                for task_index in sorted({0, index}):
                    outcome.action_hashes.append(_hash_actions(spec, agent, task_index, memory_format.loads(content)))
            except AgentError as error:
                outcome.action_error = outcome.action_error or str(error)
        return outcome


@dataclass(frozen=True)
class _FreshProcessCheckJob:
    """Acts on the first task, and learns the second, from the first task's memory alone."""

    spec: RunSpec
    memory: MemoryFile
    activity = "running from its memory alone"

    def __call__(self, progress: ProgressCallback) -> _CheckOutcome:
        spec = self.spec
        outcome = _CheckOutcome(action_hashes=[_hash_actions(spec, _load_seeded_agent(spec), 0, self.memory.read())])
        if len(spec.sequence) > 1:
            memory = _learn_sample_data(spec, _load_seeded_agent(spec), 1, self.memory.read())
            outcome.memory_hashes.append(hashlib.sha256(memory_format.dumps(memory)).hexdigest())
        return outcome


def _load_seeded_agent(spec: RunSpec) -> Agent:
    with seed_global_generators(spec.settings.seed):
        return spec.load_agent()


def _learn_sample_data(spec: RunSpec, agent: Agent, task_index: int, memory: Memory) -> Memory:
    data, task = spec.get_task_spec(task_index).make_sample_dataset(), spec.make_task(task_index, "learn")
    with explain_agent_errors(f"learning task {task_index + 1}"), seed_global_generators(spec.settings.seed) as seeder:
        seeder.seed_generators(task.seed)
        memory = agent.learn(task, data, memory)
        memory_format.memory_bytes(memory)
    return memory


def _check_budget(spec: RunSpec, memory: Memory, task_index: int) -> Finding:
    try:
        memory_bytes = spec.enforce_budget(memory, task_index)
    except BudgetExceeded as error:
        return False, str(error)
    budget, text = spec.settings.budget, f"After task {task_index + 1}, memory is {format_bytes(memory_bytes)}"
    limit = format_bytes(budget.get_limit_bytes(task_index + 1))
    return True, f"{text}." if budget.is_unlimited else f'{text} of the {limit} that "{budget.name}" allows.'


def _hash_actions(spec: RunSpec, agent: Agent, task_index: int, memory: Memory) -> str:
    """Return a hash of the policy's first few actions on a task."""
    env, task = spec.get_task_spec(task_index).make_vector_env(_EPISODE_COUNT), spec.make_task(task_index, "policy")
    with explain_agent_errors(f"acting on task {task_index + 1}"), seed_global_generators(spec.settings.seed) as seeder:
        seeder.seed_generators(task.seed)
        steps = run_episodes(env, agent.policy(task, memory), range(_EPISODE_COUNT))
        actions = np.array([step.actions for step in islice(steps, _EPISODE_LENGTH)])
    env.close()
    return hashlib.sha256(actions.tobytes()).hexdigest()
