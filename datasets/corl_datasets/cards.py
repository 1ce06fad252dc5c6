"""A task's card: the training metadata and the evaluated returns of its behaviour policies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic

from corl_bench import DatasetError, Policy, TaskSpec
from corl_bench.errors import format_validation_error
from corl_bench.sequences.evaluation import collect_episode_returns
from corl_bench.utils.files import write_atomically
from corl_bench.utils.seeds import derive_seed

CARD_FILE = "card.json"
REFERENCE_EPISODES = 100


class ReturnStatistics(pydantic.BaseModel):
    """The mean and the sample standard deviation of the returns of `episodes` episodes."""

    mean: float
    std: float
    episodes: int

    @classmethod
    def from_returns(cls, returns: Sequence[float]) -> ReturnStatistics:
        """Summarise two or more episode `returns`, rounded to two decimals."""
        mean, std = round(float(np.mean(returns)), 2), round(float(np.std(returns, ddof=1)), 2)
        return cls(mean=mean, std=std, episodes=len(returns))


def evaluate_returns(task: TaskSpec, policy: Policy, seed_label: str, episode_count: int) -> ReturnStatistics:
    """Run `policy` on `task` for `episode_count` episodes. Evaluations with different `seed_label`s share no seed."""
    seeds = [derive_seed(task.name, seed_label, index) for index in range(episode_count)]
    return ReturnStatistics.from_returns(collect_episode_returns(task, lambda: policy, seeds))


class Card(pydantic.BaseModel):
    """The contents of `card.json`."""

    format_version: Literal[1] = 1
    seed: int | None = None
    trained_for: int | None = None
    """Number of SAC updates, or of DQN agent steps."""
    checkpoints: dict[str, int] = {}
    """Policy name -> the update or step count of its checkpoint."""
    returns: dict[str, ReturnStatistics]
    """Keys: `random`, `do_nothing`, and `teacher` or else `medium`, `expert` (both sampling), `expert_mean_action`.

    A task of a family has no `expert`. The card of the family's policy has a key per task of the paper's track.
    """
    curve: dict[int, float] = {}
    """Update or step count -> the mean return of the training episodes in the window that ends there."""

    @classmethod
    def load(cls, directory: Path) -> Card:
        """Read the card in `directory`.

        Raises:
            DatasetError: The file is missing, unreadable or invalid.
        """
        try:
            return cls.model_validate_json((directory / CARD_FILE).read_bytes())
        except OSError as error:
            raise DatasetError(f"There is no trained policy in {directory}: {error.strerror}.") from None
        except pydantic.ValidationError as error:
            raise DatasetError(f"{directory / CARD_FILE} is invalid: {format_validation_error(error)}.") from None

    def save(self, directory: Path) -> None:
        """Write the card into `directory` atomically."""
        write_atomically(directory / CARD_FILE, (self.model_dump_json(indent=1) + "\n").encode())
