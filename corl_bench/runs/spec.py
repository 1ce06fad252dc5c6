"""The specification of a run: its agent, sequence and settings."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pydantic

from corl_bench.core.agent import Agent, ReportCallback, Task, Track, can_learn_batch
from corl_bench.core.budget import Budget, enforce_budget
from corl_bench.core.memory import Memory
from corl_bench.errors import UsageError, format_validation_error
from corl_bench.results.schema import Inputs, RunRecord, SequenceRecord, Settings, TaskRecord
from corl_bench.runs.agent_errors import wrap_agent_errors
from corl_bench.runs.fingerprint import AgentFingerprint, hash_env_definitions, hash_protocol_source
from corl_bench.runs.seeding import derive_task_seed
from corl_bench.sequences.spec import TaskSequence, TaskSpec
from corl_bench.utils.formatting import format_bytes, slugify
from corl_bench.utils.hashing import hash_json
from corl_bench.workers.pickling import PickledValue

MAX_AGENT_BYTES = 64 * 1024
_DEFAULT_CURVE_POINT_COUNT = 10


@dataclass(frozen=True)
class SerializedAgent:
    """An agent as it was when a run was requested."""

    pickled: PickledValue
    fingerprint: AgentFingerprint
    preload_modules: tuple[str, ...] = ()
    """The agent's optional attribute of that name: libraries to import once per run, instead of once per worker."""
    can_batch: bool = False
    """Whether the agent has a `learn_batch` that belongs with its `learn`."""

    @classmethod
    def from_agent(cls, agent: object, track: Track = "paper") -> SerializedAgent:
        """Pickle and fingerprint `agent`, or if it has that method, what `agent.configure_for_track(track)` returns.

        Raises:
            UsageError: It is no agent, or cannot be sent to a worker.
        """
        if not isinstance(agent, type) and (configure := getattr(agent, "configure_for_track", None)):
            agent = configure(track)
        pickled, preload_modules = _pickle_agent(agent), tuple(getattr(agent, "preload_modules", ()))
        return cls(pickled, AgentFingerprint.from_agent(agent), preload_modules, can_learn_batch(agent))


@dataclass(frozen=True)
class RunSpec:
    """What stays constant throughout a run."""

    agent: SerializedAgent
    sequence: TaskSequence
    settings: Settings

    @cached_property
    def sequence_record(self) -> SequenceRecord:
        return make_sequence_record(self.sequence)

    @cached_property
    def task_order(self) -> list[int]:
        return self.sequence.get_task_order(self.settings.seed)

    def get_task_spec(self, index: int) -> TaskSpec:
        """Return the task that this run learns after `index` others."""
        return self.sequence[self.task_order[index]]

    @cached_property
    def env_hash(self) -> str:
        return hash_env_definitions(self.sequence)

    @property
    def title(self) -> str:
        name, sequence = self.agent.fingerprint.record.name, self.sequence
        return f"{name} on {sequence.name} {sequence.quality}, seed {self.settings.seed}"

    @cached_property
    def path_prefix(self) -> Path:
        """The start of its directory's path among the runs, which every seed and every set of inputs shares."""
        agent, sequence = self.agent.fingerprint.record, self.sequence_record
        parts = [agent.model_dump(), sequence.model_dump(), self.settings.model_dump(exclude={"seed"})]
        parents = slugify(f"{sequence.name}-v{sequence.version}"), slugify(sequence.quality)
        return Path(*parents, f"{slugify(agent.name)}-{hash_json(parts)[:6]}")

    @property
    def key(self) -> str:
        """Equal for two specifications only if they describe the same run."""
        return hash_json([str(self.path_prefix), self.settings.seed, self.agent.fingerprint.inputs, self.env_hash])

    def make_inputs(self) -> Inputs:
        """Return the inputs that are known before the run starts."""
        env_inputs = {"definition": self.env_hash}
        return Inputs(agent=self.agent.fingerprint.inputs, env=env_inputs, protocol=hash_protocol_source())

    def matches(self, record: RunRecord) -> bool:
        """Return whether `record` is a run of this agent, sequence and settings, whatever its inputs."""
        agent = record.agent.model_copy(update={"overrides": {}})
        expected = self.agent.fingerprint.record, self.sequence_record, self.settings
        return (agent, record.sequence, record.settings) == expected

    def replace_seed(self, seed: int) -> RunSpec:
        """Return the same run with another seed. The copy shares the cached values, which may take seconds."""
        spec = replace(self, settings=self.settings.model_copy(update={"seed": seed}))
        vars(spec).update(sequence_record=self.sequence_record, env_hash=self.env_hash, path_prefix=self.path_prefix)
        return spec

    def load_agent(self) -> Agent:
        """Return a new copy of the agent, with the globals that the requesting process had set."""
        agent: Agent = self.agent.pickled.load()
        self.agent.fingerprint.module_state.apply()
        return agent

    def validate_agent(self) -> None:
        """Call the agent's `validate(task)`, if it has one, in this process. It raises to refuse the sequence."""
        with wrap_agent_errors("checking that it suits the sequence"):
            if validate := getattr(self.load_agent(), "validate", None):
                validate(self.make_task(0, "learn"))

    def make_task(self, index: int, seed_label: str, report_callback: ReportCallback | None = None) -> Task:
        """Return what the agent is told about task `index`. Its seed derives from the run's and `seed_label`."""
        settings = self.settings
        label = index if settings.task_labels or seed_label == "learn" else None
        seed = derive_task_seed(settings.seed, label, seed_label)  # The seed must not reveal a hidden label.
        with closing(self.get_task_spec(index).make_env()) as env:
            observation_space, action_space = env.observation_space, env.action_space
        action_space.seed(seed)
        return Task(
            index=label,
            num_tasks=len(self.sequence),
            observation_space=observation_space,
            action_space=action_space,
            steps=settings.steps,
            seed=seed,
            budget=settings.budget,
            device=settings.device,
            report_callback=report_callback,
            task_labels=settings.task_labels,
        )

    def enforce_budget(self, memory: Memory, task_index: int) -> int:
        """Return the bytes that `memory` costs after a task. Raises `BudgetExceeded` if they are too many."""
        name, tiers = self.sequence.name, [*self.sequence.tiers]
        return enforce_budget(self.settings.budget, memory, task_count=task_index + 1, sequence_name=name, tiers=tiers)


def make_sequence_record(sequence: TaskSequence) -> SequenceRecord:
    """Return `sequence` as a result records it."""
    return SequenceRecord(
        name=sequence.name,
        version=sequence.version,
        quality=sequence.quality,
        tasks=[TaskRecord(name=task.name, dataset_id=task.dataset_id, references=task.references) for task in sequence],
        normalized=sequence.normalized,
        track=sequence.track,
    )


def resolve_settings(
    sequence: TaskSequence,
    *,
    seed: int = 0,
    steps: int | None = None,
    budget: Budget | str | None = None,
    episodes: int | None = None,
    isolate: bool = True,
    device: str = "cpu",
    curves: bool | int = False,
    full_matrix: bool | None = None,
    task_labels: bool = True,
) -> Settings:
    """Return the settings for the arguments of `run`, with the sequence's standard value in place of each None.

    Raises:
        UsageError: `sequence` is no sequence, or a value is invalid.
    """
    if not isinstance(sequence, TaskSequence):
        raise UsageError(f"Expected a sequence from make_sequence(), not {sequence!r:.100}.")
    try:
        return Settings(
            seed=seed,
            steps=sequence.steps if steps is None else steps,
            episodes=sequence.episodes if episodes is None else episodes,
            budget=sequence.budget(budget),
            isolate=isolate,
            device=str(device),
            curves=_DEFAULT_CURVE_POINT_COUNT if curves is True else curves,
            full_matrix=sequence.track == "paper" if full_matrix is None else full_matrix,
            task_labels=task_labels,
        )
    except pydantic.ValidationError as error:
        raise UsageError(f"Bad setting, {format_validation_error(error)}.") from None


def _pickle_agent(agent: object) -> PickledValue:
    if isinstance(agent, type):
        raise UsageError(f"Pass an instance of the agent, {agent.__name__}(), not its class.")
    if not isinstance(agent, Agent):
        raise UsageError(
            f"{agent!r:.100} is not an agent: it needs the methods learn(task, data, memory) and "
            "policy(task, memory). The reference agents come from corl_agents.make(name)."
        )
    try:
        pickled = PickledValue(agent)
    except Exception as error:
        raise UsageError(
            f"The agent cannot be pickled ({error}). Keep only configuration on it, and open files, "
            "loggers and models inside learn()."
        ) from error
    if (byte_count := len(pickled.content)) > MAX_AGENT_BYTES:
        raise UsageError(
            f"The agent pickles to {format_bytes(byte_count)}, over the limit of {format_bytes(MAX_AGENT_BYTES)}. "
            "Keep only configuration on it and in the globals that it uses; weights and data belong in Memory."
        )
    return pickled
