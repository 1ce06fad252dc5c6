"""The base class of dataset sources that roll out stored policies."""

import math
import os
from abc import abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from corl_bench import AgentError, Dataset, DatasetError, Policy, TaskSpec
from corl_bench.core.reference_returns import ReferenceReturns
from corl_bench.data import store
from corl_bench.data.episodes import Episode, Episodes, is_pixels
from corl_bench.sequences.generated import GeneratedDatasetSource
from corl_bench.utils.seeds import derive_seed
from corl_bench.workers.job import Job, ProgressCallback
from corl_bench.workers.supervisor import make_build_error, run_isolated
from corl_datasets.cards import Card, ReturnStatistics
from corl_datasets.collection import generate_episodes, limit_rows
from corl_datasets.kernels import make_build_environment
from corl_datasets.reference_policies import make_uniform_policy

SHIPPED_POLICY_DIRECTORY = Path(__file__).parent / "policies"
_REPLAYED_EPISODES, _SAMPLE_ROWS = 3, 400


class RolloutSource(GeneratedDatasetSource):
    """A `DatasetSource` that rolls out stored behaviour policies.

    Args:
        policies: The directory with one subdirectory of policies and a card per task name.
        rows: Number of transitions per dataset.
    """

    algorithm: ClassVar[str]
    mixtures: ClassVar[dict[str, tuple[str, ...]]]
    """Quality -> the names of the policies that contribute equal shares of its transitions."""
    expert_key: ClassVar[str]
    """The key in `Card.returns` whose mean normalises to 1."""
    num_envs: ClassVar[int]

    def __init__(self, policies: str | os.PathLike[str] = SHIPPED_POLICY_DIRECTORY, rows: int = 200_000) -> None:
        self.policy_directory, self.row_count = Path(policies), rows

    @abstractmethod
    def load_policy(self, task: TaskSpec, policy_name: str, rng: np.random.Generator) -> Policy:
        """Load the trained policy `policy_name` of `task`. A stochastic policy samples with `rng`."""

    def add_teacher_outputs(self, task: TaskSpec, episodes: Episodes) -> Episodes:
        """Return `episodes` with any additional arrays that the dataset of `task` stores."""
        return episodes

    def load_card(self, task: TaskSpec) -> Card:
        """Read the card of `task`, or raise `DatasetError` if it is missing or invalid."""
        return Card.load(self.policy_directory / task.name)

    def get_reference_returns(self, task: TaskSpec) -> ReferenceReturns:
        """Return the reference returns of `task` at its quality, from the card that `load_card` reads."""
        returns = self.load_card(task).returns
        keys = "random", "do_nothing", self.mixtures[task.quality][0], self.expert_key
        return ReferenceReturns(*(returns[key].mean for key in keys))

    def make_sample_dataset(self, task: TaskSpec) -> Dataset:
        """Return a short random rollout. Vector data is tiled to `row_count`, so that memory use is representative."""
        policy = make_uniform_policy(task, np.random.default_rng(0))
        short_task = replace(task, env_kwargs={**task.env_kwargs, "max_episode_steps": 200})
        episodes = list(limit_rows(generate_episodes(short_task, policy, "preview", 2), _SAMPLE_ROWS))
        repeat_count = 1 if is_pixels(episodes[0].states) else max(self.row_count // _SAMPLE_ROWS, 1)
        return self.add_teacher_outputs(task, Episodes.concatenate(episodes * repeat_count)).to_dataset()

    def write_dataset(self, task: TaskSpec, directory: Path, progress: Callable[[int, int], None]) -> None:
        """Build the dataset of `task` in the empty `directory`, calling `progress(completed_rows, total_rows)`.

        Raises:
            DatasetError: A policy is invalid or disagrees with its card, a write fails, or the build process dies.
        """
        from corl_datasets.minari_format import write_minari  # Minari is slow to import, and runs do not need it.

        job = _RolloutJob(self, task, directory / store.ARRAYS_FILE)
        run_build_job(job, lambda count: progress(count, self.row_count))
        episodes, policy_names = Episodes.load(job.path), " and ".join(self.mixtures[task.quality])
        description = f"{self.row_count:,} transitions of {task.name}, from the {policy_names} policy in equal shares."
        write_minari(task, episodes, directory, {"algorithm_name": self.algorithm, "description": description})

    def verify_dataset(self, task: TaskSpec, directory: Path) -> None:
        """Verify the dataset of `task` in `directory` against Minari's reader and the simulator.

        Raises:
            DatasetError: Minari reads different episodes, or one of the first episodes does not replay exactly.
        """
        from corl_datasets.minari_format import verify_minari

        episodes = list(Episodes.load(directory / store.ARRAYS_FILE))
        verify_minari(task, episodes, directory)
        with closing(task.make_env()) as env:
            for index, episode in enumerate(episodes[:_REPLAYED_EPISODES]):
                observations = episode.observations
                is_equal = np.array_equal(env.reset(seed=episode.seed)[0], observations[0])
                for action, observation, reward in zip(episode.actions, observations[1:], episode.rewards, strict=True):
                    actual = env.step(action)
                    is_equal = is_equal and np.array_equal(actual[0], observation) and actual[1] == reward
                if not is_equal:
                    cause = f"episode {index} does not replay in this machine's simulator"
                    raise store.make_corruption_error(task.dataset_id, cause)

    def collect_episodes(self, task: TaskSpec, progress: Callable[[int], None]) -> Episodes:
        """Roll out the shuffled episodes of `task` in this process, calling `progress(row_count)` after each.

        Raises:
            DatasetError: A policy's mean return disagrees with its card.
        """
        mixture, collected_rows = self.mixtures[task.quality], 0
        episodes: list[Episode] = []
        for name in mixture:
            seed_label, first_index = f"{task.dataset_id} {name}", len(episodes)
            rng = np.random.default_rng(derive_seed(seed_label))
            policy = make_uniform_policy(task, rng) if name == "random" else self.load_policy(task, name, rng)
            rollout = generate_episodes(task, policy, seed_label, self.num_envs)
            for episode in limit_rows(rollout, self.row_count // len(mixture)):
                episodes.append(episode)
                collected_rows += len(episode.rewards)
                progress(collected_rows)
            self._check_returns(task, name, episodes[first_index:-1])  # The last episode may be truncated.
        # Shuffled, so that a row's index is independent of the policy that generated it.
        order = np.random.default_rng(derive_seed(task.dataset_id)).permutation(len(episodes))
        return Episodes.concatenate([episodes[i] for i in order])

    def _check_returns(self, task: TaskSpec, policy_name: str, episodes: list[Episode]) -> None:
        """Compare the mean return with the card's: other platforms produce other bytes, but the same distribution."""
        if len(episodes) < 2:
            return
        references, expected = self.get_reference_returns(task), self.load_card(task).returns[policy_name]
        actual = ReturnStatistics.from_returns([float(episode.rewards.sum()) for episode in episodes])
        standard_error = max(expected.std, actual.std) * math.sqrt(1 / expected.episodes + 1 / actual.episodes)
        if abs(actual.mean - expected.mean) > 5 * standard_error + 0.02 * (references.expert - references.random):
            raise DatasetError(
                f"The {policy_name} policy of {task.name} has mean return {actual.mean:.1f}, but {expected.mean:.1f} "
                "on its card, so this machine's simulator differs. constraints.txt lists versions known to work."
            )


def run_build_job[Outcome](job: Job[Outcome], progress: ProgressCallback = lambda count: None) -> Outcome:
    """Run `job` in a new process with the kernels of the leaderboard's builds. Raises `DatasetError` if that dies."""
    try:
        return run_isolated(job, progress, environment=make_build_environment())
    except AgentError as error:
        raise make_build_error(error) from None


@dataclass(frozen=True)
class _RolloutJob:
    """Writes the episodes of `task` to `path`. It runs in a new process, where the kernels can still be selected."""

    source: RolloutSource
    task: TaskSpec
    path: Path

    @property
    def activity(self) -> str:
        return f"building {self.task.dataset_id}"

    def __call__(self, progress: Callable[[int], None]) -> dict[str, Any]:
        with store.wrap_write_errors(self.task.dataset_id):
            self.source.add_teacher_outputs(self.task, self.source.collect_episodes(self.task, progress)).save(
                self.path
            )
        return {}
