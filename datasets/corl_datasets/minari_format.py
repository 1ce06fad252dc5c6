"""Writes episodes in Minari's HDF5 format, and verifies that Minari reads them back."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from minari.dataset.minari_storage import MinariStorage

from corl_bench import TaskSpec
from corl_bench.data import store
from corl_bench.data.episodes import Episode
from corl_bench.data.minari_reader import open_minari_dataset
from corl_bench.utils.arrays import Array


def _make_columns(episode: Episode) -> dict[str, Any]:
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
    }


def _get_gzip_options(stacks: Array) -> dict[str, Any]:
    """Every HDF5 reader supports gzip. A chunk is a vertical strip, so gzip's small window spans several stacks."""
    chunks = (min(len(stacks), 64), *stacks.shape[1:-1], -(-stacks.shape[-1] // 4))
    return {"chunks": chunks, "compression": "gzip", "compression_opts": 6}


def write_minari(task: TaskSpec, episodes: Iterable[Episode], directory: Path, metadata: dict[str, Any]) -> None:
    """Write the `episodes` of `task` as a Minari dataset in `directory/data`, adding `metadata` to Minari's own."""
    with closing(task.make_env()) as env:
        spaces = env.observation_space, env.action_space
        storage = MinariStorage.new(directory / "data", *spaces, env.spec, "hdf5", jpeg_encoding=False)
    total_episodes = total_steps = 0
    # Minari's own writer makes every array resizable, which triples the size of a short episode.
    with h5py.File(directory / "data" / "main_data.hdf5", "w", track_order=True) as file:
        for episode in episodes:
            group = file.create_group(f"episode_{total_episodes}")
            group.attrs.update(id=total_episodes, seed=episode.seed, total_steps=len(episode.rewards))
            for name, column in _make_columns(episode).items():
                group.create_dataset(name, data=column, **(_get_gzip_options(column) if column.ndim == 4 else {}))
            if episode.teacher_q is not None:
                group["infos/teacher_q"] = episode.teacher_q
            total_episodes += 1
            total_steps += len(episode.rewards)
    references = task.references
    standard_metadata = {
        "dataset_id": task.dataset_id,
        "minari_version": minari.__version__,
        "total_episodes": total_episodes,
        "total_steps": total_steps,
        "dataset_size": storage.get_size(),
        "ref_min_score": references.random,
        "ref_max_score": references.expert,
    }
    storage.update_metadata(standard_metadata | metadata)


def verify_minari(task: TaskSpec, episodes: Iterable[Episode], directory: Path) -> None:
    """Raise `DatasetError` unless Minari reads exactly `episodes` from the dataset of `task` in `directory`."""
    stored_episodes = open_minari_dataset(directory).iterate_episodes()
    for index, (actual, expected) in enumerate(zip(stored_episodes, episodes, strict=True)):
        for name, column in _make_columns(expected).items():
            if not np.array_equal(getattr(actual, name), column):
                raise store.make_corruption_error(task.dataset_id, f"Minari reads different {name} in episode {index}")
