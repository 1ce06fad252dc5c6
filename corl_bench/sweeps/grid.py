"""Reads a sweep, and checks every run in it before any begins."""

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from corl_bench.core.agent import Agent
from corl_bench.errors import UsageError
from corl_bench.results.schema import AgentRecord, Result, SequenceRecord, Settings, find_conflict
from corl_bench.runs.agent_loader import load_agent
from corl_bench.runs.spec import RunSpec, SerializedAgent, resolve_settings
from corl_bench.sequences.factory import is_sequence_file, make_sequence
from corl_bench.sequences.spec import TaskSequence
from corl_bench.utils.config import ConfigModel, prefix_usage_errors, read_toml
from corl_bench.utils.hashing import hash_json

MAX_RUNS = 100_000

_AsList = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Names = Annotated[list[str], _AsList, Field(min_length=1)]


class _GridConfig(ConfigModel):
    """The keys that apply to all agents, and that an agent's own table may override."""

    sequences: Annotated[list[Any], _AsList, Field(min_length=1)] | None = None
    qualities: _Names = Field(default=["M"])
    budgets: Annotated[list[str | int | None], _AsList, Field(min_length=1)] = Field(default=[None])
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = Field(default=[0])
    steps: PositiveInt | None = None
    episodes: PositiveInt | None = None
    curves: bool | NonNegativeInt = False
    full_matrix: bool | None = None
    task_labels: bool = True
    device: str = "cpu"


class _AgentConfig(_GridConfig):
    agent: Any
    options: dict[str, Any] = Field(default_factory=dict)
    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)


_AsTable = BeforeValidator(lambda value: value if isinstance(value, dict) else {"agent": value})


class _SweepConfig(_GridConfig):
    agents: Annotated[list[Annotated[_AgentConfig, _AsTable]], _AsList, Field(min_length=1)]
    out: str | None = None
    timeout: PositiveFloat | None = None
    logger: str | None = None
    batch_seeds: bool | None = None


@dataclass(frozen=True)
class Sweep:
    """The validated runs of a sweep."""

    runs: list[RunSpec]
    """Ordered by seed, so that an unfinished sweep has every row of its tables."""
    out: Path
    timeout: float | None
    logger: str | None = None
    batch_seeds: bool | None = None

    @classmethod
    def read(cls, source: str | os.PathLike[str] | Mapping[str, Any]) -> Sweep:
        """Expand a TOML file, whose paths are relative to its directory, or a dict that may hold agent objects.

        Raises:
            UsageError: A key, name or option is invalid, or there are more than `MAX_RUNS` runs.
        """
        if isinstance(source, Mapping):
            return cls._expand(_SweepConfig.parse(source), Path.cwd())
        path = Path(source).expanduser()
        table = read_toml(path)
        with prefix_usage_errors(path):
            return cls._expand(_SweepConfig.parse(table), path.parent)

    @classmethod
    def _expand(cls, config: _SweepConfig, base_directory: Path) -> Sweep:
        grids = [
            config.model_copy(update={key: getattr(entry, key) for key in entry.model_fields_set})
            for entry in config.agents
        ]
        run_count = sum(_count_runs(grid, entry) for grid, entry in zip(grids, config.agents, strict=True))
        if run_count > MAX_RUNS:
            raise UsageError(f"This is {run_count:,} runs, and a sweep takes up to {MAX_RUNS:,}.")
        expander = _Expander(base_directory)
        specs: list[RunSpec] = []
        for index, (grid, entry) in enumerate(zip(grids, config.agents, strict=True)):
            specs += expander.expand_entry(grid, entry, f"agents[{index}]")
        specs_by_key = {spec.key: spec for spec in sorted(specs, key=lambda spec: spec.settings.seed)}
        out = Path("runs") if config.out is None else base_directory / Path(config.out).expanduser()
        return cls(list(specs_by_key.values()), out, config.timeout, config.logger, config.batch_seeds)

    def select_shard(self, index: int, count: int) -> Sweep:
        """Return every `count`-th run. Shards are numbered from 0 or from 1: shard `count` is shard 0."""
        if count < 1 or not 0 <= index <= count:
            raise UsageError(f"There is no shard {index}/{count}.")
        return replace(self, runs=self.runs[index % count :: count])

    def exclude_existing(self, results: Iterable[Result]) -> Sweep:
        """Return the sweep without the runs whose row already has their seed among `results`.

        Only an agent that declares a version is matched, since its row does not depend on the run's inputs.
        """

        def make_key(agent: AgentRecord, sequence: SequenceRecord, settings: Settings) -> str:
            rules = settings.model_dump(exclude={"curves", "full_matrix", "device"})
            return hash_json([agent.label, agent.version, sequence.model_dump(), rules])

        options_by_key = defaultdict(list)
        for result in results:
            if result.agent.version is not None:
                options_by_key[make_key(result.agent, result.sequence, result.settings)].append(result.agent.options)

        def is_missing(spec: RunSpec) -> bool:
            agent = spec.agent.fingerprint.record
            stored_options = options_by_key.get(make_key(agent, spec.sequence_record, spec.settings), ())
            return all(find_conflict(agent.options, options) is not None for options in stored_options)

        return replace(self, runs=list(filter(is_missing, self.runs)))


def _count_runs(grid: _GridConfig, entry: _AgentConfig) -> int:
    return math.prod(map(len, [grid.sequences or [], grid.qualities, grid.budgets, grid.seeds, *entry.vary.values()]))


class _Expander:
    def __init__(self, base_directory: Path) -> None:
        self.base_directory = base_directory
        self._make_sequence = functools.cache(make_sequence)

    def expand_entry(self, grid: _GridConfig, entry: _AgentConfig, key_path: str) -> Iterator[RunSpec]:
        def locate_key(key: str) -> str:
            return f"{key_path}.{key}" if key in entry.model_fields_set else key

        if grid.sequences is None:
            raise UsageError("sequences: Field required")
        with prefix_usage_errors(f"{locate_key('sequences')} and {locate_key('qualities')}"):
            sequences = [self._resolve_sequence(name, quality) for name in grid.sequences for quality in grid.qualities]
        with prefix_usage_errors(locate_key("budgets")):
            budgeted_sequences = [
                (sequence, sequence.budget(budget)) for sequence in sequences for budget in grid.budgets
            ]
        settings = grid.model_dump(include={"steps", "episodes", "curves", "full_matrix", "task_labels", "device"})
        with prefix_usage_errors(key_path):
            for agent in self._load_agents(entry):
                serialize_agent = functools.cache(functools.partial(SerializedAgent.from_agent, agent))
                for sequence, budget in budgeted_sequences:
                    run_settings = resolve_settings(sequence, budget=budget, **settings)
                    spec = RunSpec(serialize_agent(sequence.track), sequence, run_settings)
                    spec.validate_agent()
                    yield from map(spec.replace_seed, grid.seeds)

    def _resolve_sequence(self, name: Any, quality: str) -> TaskSequence:
        if isinstance(name, TaskSequence):
            return name
        return self._make_sequence(
            self.base_directory / Path(name).expanduser() if is_sequence_file(name) else str(name), quality
        )

    def _load_agents(self, entry: _AgentConfig) -> Iterator[object]:
        for name in entry.options.keys() & entry.vary.keys():
            raise UsageError(f"{name} is in both `options` and `vary`.")
        if isinstance(entry.agent, Agent) and (entry.options or entry.vary):
            raise UsageError("Options go with an agent's name. An agent object has its options already.")
        for values in itertools.product(*entry.vary.values()):
            options = {**entry.options, **dict(zip(entry.vary, values, strict=True))}
            is_name = isinstance(entry.agent, str)
            yield load_agent(entry.agent, options, self.base_directory) if is_name else entry.agent
