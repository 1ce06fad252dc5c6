"""Complete episodes as flat arrays: the output of a rollout, and the file format of a dataset."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from corl_bench.core.dataset import Dataset
from corl_bench.core.frames import STACK_SIZE, FrameStacks, compress_frames, decompress_frames, iterate_frame_chunks
from corl_bench.errors import DatasetError
from corl_bench.utils.arrays import Array


class Episode(NamedTuple):
    """One episode of a rollout."""

    seed: int
    """Resetting the env with this and replaying the actions gives the same episode."""
    states: Array
    """One row more than `actions`. For pixels, only the newest frame of each observation."""
    actions: Array
    rewards: Array
    terminated: bool
    """Whether it reached a terminal state. If not, it was truncated."""
    teacher_q: Array | None = None
    """One row per state."""

    @property
    def observations(self) -> Array:
        """The observation at each state. For pixels, these are frame stacks."""
        indices = np.arange(len(self.states))
        return np.asarray(_stack_observations(self.states, indices, indices)[:])


def is_pixels(states: Array) -> bool:
    """Return whether `states` holds greyscale frames, as opposed to vectors."""
    return states.ndim == 3 and states.dtype == np.uint8


def _stack_observations(states: Array, rows: Array, history_lengths: Array) -> Any:
    if is_pixels(states):
        return FrameStacks(states, rows, np.minimum(history_lengths, STACK_SIZE - 1).astype(np.int8))
    return states.take(rows, axis=0)


@dataclass(frozen=True)
class Episodes:
    """Concatenated episodes. `seeds`, `lengths` and `terminated` have one entry per episode."""

    seeds: Array
    lengths: Array
    terminated: Array
    states: Array
    actions: Array
    rewards: Array
    teacher_q: Array | None = None
    teacher_weights: dict[str, Array] | None = None

    @classmethod
    def concatenate(cls, episodes: Sequence[Episode]) -> Episodes:
        """Return `episodes` as flat arrays, without their `teacher_q`."""
        return cls(
            seeds=np.array([episode.seed for episode in episodes], dtype=np.int64),
            lengths=np.array([len(episode.rewards) for episode in episodes], dtype=np.int64),
            terminated=np.array([episode.terminated for episode in episodes], dtype=bool),
            states=np.concatenate([episode.states for episode in episodes]),
            actions=np.concatenate([episode.actions for episode in episodes]),
            rewards=np.concatenate([episode.rewards for episode in episodes]),
        )

    def __iter__(self) -> Iterator[Episode]:
        stop_rows = np.cumsum(self.lengths)
        for index, (start, stop) in enumerate(zip(stop_rows - self.lengths, stop_rows, strict=True)):
            state_rows, step_rows = slice(start + index, stop + index + 1), slice(start, stop)
            teacher_q = None if self.teacher_q is None else self.teacher_q[state_rows]
            columns = self.states[state_rows], self.actions[step_rows], self.rewards[step_rows]
            yield Episode(int(self.seeds[index]), *columns, bool(self.terminated[index]), teacher_q)

    def save(self, path: Path) -> None:
        """Write the arrays to `path` in the safetensors format, with frames compressed."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        arrays |= {f"teacher_weights/{name}": value for name, value in (self.teacher_weights or {}).items()}
        if is_pixels(self.states):
            arrays |= {f"frames/{name}": value for name, value in compress_frames(arrays.pop("states")).items()}
        path.write_bytes(safetensors.numpy.save(arrays))

    @classmethod
    def load(cls, path: Path) -> Episodes:
        """Return the episodes that `save` wrote to `path`. I/O and format errors propagate."""
        fields: dict[str, Any] = {}
        for key, array in safetensors.numpy.load_file(path).items():
            group, _, name = key.rpartition("/")
            (fields.setdefault(group, {}) if group else fields)[name] = array
        if "frames" in fields:
            fields["states"] = decompress_frames(fields.pop("frames"))
        return cls(**fields)

    def to_dataset(self) -> Dataset:
        """Return the episodes as a `Dataset`, with one row per transition."""
        rows, stop_rows = np.arange(len(self.rewards)), np.cumsum(self.lengths)
        state_indices = rows + np.repeat(np.arange(len(self.lengths)), self.lengths)
        history_lengths = rows - np.repeat(stop_rows - self.lengths, self.lengths)
        terminations, truncations = np.zeros((2, len(rows)), dtype=bool)
        terminations[stop_rows - 1], truncations[stop_rows - 1] = self.terminated, ~self.terminated
        return Dataset(
            observations=_stack_observations(self.states, state_indices, history_lengths),
            actions=self.actions,
            rewards=self.rewards.astype(np.float32),
            next_observations=_stack_observations(self.states, state_indices + 1, history_lengths + 1),
            terminations=terminations,
            truncations=truncations,
            teacher_q=None if self.teacher_q is None else self.teacher_q[state_indices],
            teacher_weights=self.teacher_weights,
        )


@contextmanager
def wrap_format_errors(path: Path) -> Iterator[None]:
    """Convert the errors that decoding an invalid episodes file `path` raises into a `DatasetError`."""
    try:
        yield
    except (safetensors.SafetensorError, zstd.ZstdError, LookupError, TypeError, ValueError) as error:
        raise DatasetError(f"{path} is not a valid episodes file: {error}.") from None


def has_frames(path: Path) -> bool:
    """Return whether the file that `Episodes.save` wrote to `path` has pixel states. Only its header is read.

    Raises:
        DatasetError: The file is not in the safetensors format.
    """
    with wrap_format_errors(path), safetensors.safe_open(path, "np") as file:
        array_names = file.keys()
    return "frames/bytes" in array_names


def hash_pixel_episodes(path: Path) -> str:
    """Return the SHA-256 of the decompressed frames and the other arrays that `Episodes.save` wrote to `path`.

    `teacher_q` is excluded: the frames and the teacher's weights determine it, up to the processor's rounding.

    Raises:
        DatasetError: The file or its frames cannot be decoded.
    """
    with wrap_format_errors(path):
        arrays = safetensors.numpy.load_file(path)
        arrays.pop("teacher_q", None)
        compressed_frames = {name: arrays.pop(f"frames/{name}") for name in ("bytes", "sizes", "shape")}
        names = sorted(arrays)
        header = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
        header.append(["frames", "uint8", compressed_frames["shape"].tolist()])
        hasher = hashlib.sha256(json.dumps(header).encode())
        for name in names:
            hasher.update(arrays[name].data)
        for chunk in iterate_frame_chunks(compressed_frames):
            hasher.update(chunk.data)
    return hasher.hexdigest()
