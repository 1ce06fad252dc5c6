"""Loads a finished run's final policy, to act with, evaluate again or record."""

import os
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from corl_bench.core.agent import Agent, Policy
from corl_bench.envs.no_autoreset import NoAutoresetVectorEnv
from corl_bench.envs.rollout import run_episodes
from corl_bench.errors import UsageError
from corl_bench.results.schema import Result, Settings, find_conflict
from corl_bench.runs.agent_errors import wrap_agent_errors
from corl_bench.runs.agent_loader import get_registered_agents
from corl_bench.runs.directories import RESULT_FILE
from corl_bench.runs.fingerprint import AgentFingerprint
from corl_bench.runs.inputs import InputReader
from corl_bench.runs.jobs import EvaluateJob, MemoryFile, get_memory_path
from corl_bench.runs.spec import RunSpec, SerializedAgent, make_sequence_record
from corl_bench.sequences.factory import make_sequence
from corl_bench.sequences.spec import TaskSequence
from corl_bench.utils.credentials import redact_credentials
from corl_bench.utils.files import open_atomically
from corl_bench.workers.supervisor import run_isolated

_GIF_SIZE, _GIF_MILLISECONDS, _GIF_MAX_FRAMES = 240, 40, 1_000


class SavedRun:
    """The finished run in `folder`, or the only one below it.

    Args:
        folder: A run's directory, or a directory with exactly one finished run below it.
        agent: The run's agent. A result holds no code, so it is required unless it is a reference agent.
        sequence: The run's sequence, unless it is a registered one.

    Raises:
        UsageError: There is not exactly one run, or it was made with another agent or sequence.
    """

    def __init__(
        self, folder: str | os.PathLike[str], agent: Agent | None = None, sequence: TaskSequence | None = None
    ) -> None:
        result_paths = sorted(Path(folder).expanduser().absolute().rglob(RESULT_FILE))
        if len(result_paths) != 1:
            listing = "".join(f"\n  {path.parent}" for path in result_paths[:20])
            raise UsageError(f"Expected one finished run in {folder}, and found {len(result_paths)}.{listing}")
        self.result = result = Result.load(result_paths[0])
        sequence = sequence or _make_recorded_sequence(result)
        if make_sequence_record(sequence) != result.sequence:
            raise UsageError(f"The run was made on {result.sequence.name} {result.sequence.quality}, not {sequence}.")
        serialized_agent = SerializedAgent.from_agent(
            agent or _make_registered_agent(result.agent.name), sequence.track
        )
        _verify_agent(serialized_agent.fingerprint, result)
        self._spec = RunSpec(serialized_agent, sequence, result.settings)
        memory_path = get_memory_path(result_paths[0].parent, len(sequence) - 1)
        self._memory = MemoryFile(memory_path, result.stages[-1].memory_sha256)

    def policy(self, task: int) -> Policy:
        """Return the final policy for the task with index `task`. Raises `UsageError` if there is no such task."""
        if not 0 <= task < len(self._spec.sequence):
            raise UsageError(f"The run has tasks 0 to {len(self._spec.sequence) - 1}, not {task}.")
        return self._spec.load_agent().policy(self._spec.make_task(task, "policy 0"), self._memory.read())

    def evaluate(self, *, episodes: int | None = None, seed: int | None = None) -> list[list[float]]:
        """Return the final policy's episode returns, in the run's task order. The arguments default to the run's."""
        changes = {name: value for name, value in {"episodes": episodes, "seed": seed}.items() if value is not None}
        # The run's order stays, whatever the seed of the episodes.
        tasks = tuple(map(self._spec.get_task_spec, range(len(self._spec.sequence))))
        sequence = replace(self._spec.sequence, tasks=tasks, shuffled=False)
        spec = replace(self._spec, sequence=sequence, settings=Settings(**{**dict(self._spec.settings), **changes}))
        return run_isolated(EvaluateJob(spec, len(spec.sequence) - 1, self._memory)).episode_returns

    def record(self, path: str | os.PathLike[str], task: int, *, seed: int = 0) -> float:
        """Write one episode of task `task` to `path` as a real-time GIF of at most 1,000 frames.

        Returns:
            The return of the whole episode.
        """
        from PIL import Image

        policy, task_spec, episode_return = self.policy(task), self._spec.get_task_spec(task), 0.0
        env = task_spec.make_env(render_mode="rgb_array")
        frames: list[Image.Image] = []
        step_milliseconds = 1000 / env.metadata.get("render_fps", 25)
        frame_stride = max(round(_GIF_MILLISECONDS / step_milliseconds), 1)
        with closing(env), wrap_agent_errors("being recorded"):
            for index, step in enumerate(run_episodes(NoAutoresetVectorEnv([env]), policy, [seed], task_spec.epsilon)):
                episode_return += float(step.rewards[0])
                if index % frame_stride == 0 and len(frames) < _GIF_MAX_FRAMES:
                    image = Image.fromarray(env.render())  # type: ignore[arg-type]
                    frames.append(image.resize((_GIF_SIZE, _GIF_SIZE * image.height // image.width)))
        with open_atomically(Path(path)) as file:
            duration = frame_stride * step_milliseconds
            frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
        return episode_return


def _verify_agent(fingerprint: AgentFingerprint, result: Result) -> None:
    """Raise `UsageError` if the agent has other options than the run's, and warn if its code may differ."""
    agent, stored = fingerprint.record, result.agent
    variables = {str(variable): value.encoded for variable, value in fingerprint.module_state.values.items()}
    stored_options = {**stored.options, **stored.overrides}
    if option := find_conflict({**agent.options, **redact_credentials(variables)}, stored_options):
        raise UsageError(f"The run was made by an agent with another configuration: {option}={stored_options[option]}.")
    class_names = [record.class_path.rpartition(".")[2] for record in (agent, stored)]
    if agent.name.partition("[")[0] != stored.name.partition("[")[0] and class_names[0] != class_names[1]:
        raise UsageError(f"The run was made by another agent, {stored.name}.")
    if stored.version is not None and stored.version == agent.version:
        return
    inputs = {key: value for key, value in result.inputs.agent.items() if not key.startswith("library:")}
    if change := InputReader().find_change(inputs, fingerprint.inputs, stored.overrides):
        warnings.warn(f"Since the run, {change} may have changed, so the agent may act differently.", stacklevel=3)


def _make_recorded_sequence(result: Result) -> TaskSequence:
    name, _, order = result.sequence.name.rstrip("]").partition("[")
    if name.lower().endswith(".toml"):  # A result must not choose a file to be read.
        raise UsageError(f"{name} is not a standard sequence.")
    try:
        return make_sequence(name, result.sequence.quality, [int(i) for i in order.split(",")] if order else None)
    except ValueError as error:
        raise UsageError(f"Cannot make {result.sequence.name}; pass the run's sequence (--sequence). {error}") from None


def _make_registered_agent(name: str) -> Agent:
    factory = get_registered_agents().get(name)
    if factory is None:
        raise UsageError(f"Pass the agent that made the run, {name}, with its options (--agent, --option).")
    return factory()
