"""Pixel observations that store each frame once."""

import math
from collections.abc import Iterator, Mapping
from compression import zstd
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from corl_bench.errors import UsageError
from corl_bench.utils.arrays import Array, make_read_only

STACK_SIZE = 4
_FRAMES_PER_CHUNK = 8_192
_WINDOW_BITS = 26  # The zstd window spans a chunk, so a recurring scene costs few bytes.


class FrameStacks:
    """Indexed like a (rows, 4, height, width) array, but stacks frames only for the requested rows.

    Row i is the four frames that end at `frames[newest_indices[i]]`. Only `history_lengths[i]` frames of its episode
    precede that one; the remainder are black, so a stack never includes a frame of another episode.
    """

    def __init__(self, frames: Array, newest_indices: Array, history_lengths: Array) -> None:
        self.frames = make_read_only(frames)
        self.newest_indices, self.history_lengths = make_read_only(newest_indices), make_read_only(history_lengths)
        self.shape = (len(newest_indices), STACK_SIZE, *frames.shape[1:])
        self.dtype, self.ndim = frames.dtype, len(self.shape)

    def __len__(self) -> int:
        return len(self.newest_indices)

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, tuple):
            raise UsageError("Index frame stacks by row first, and then index the result: stacks[rows][:, -1].")
        offsets = np.arange(STACK_SIZE - 1, -1, -1)
        stacks: Array = self.frames.take(self.newest_indices[rows][..., None] - offsets, axis=0, mode="wrap")
        stacks[offsets > self.history_lengths[rows][..., None]] = 0
        return stacks

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UsageError(
            f"An array of all {len(self):,} frame stacks would take {math.prod(self.shape) / 2**30:.1f} GiB. "
            "Index the rows that you need, or use [:] for all of them."
        )


class IndexedFrames:
    """Indexed like the array `frames[indices]`, but copies only the requested rows. `np.asarray` copies all."""

    def __init__(self, frames: Array, indices: Array) -> None:
        self.frames, self.indices = make_read_only(frames), make_read_only(indices)
        self.shape, self.dtype, self.ndim = (len(indices), *frames.shape[1:]), frames.dtype, frames.ndim

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, tuple):
            raise UsageError("Index frames by row first, and then index the result: frames[rows][:, -1].")
        return np.asarray(self.frames.take(self.indices[rows], axis=0))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype=dtype)


def compress_frames(frames: Array, rows: Array | None = None, level: int = 9) -> dict[str, Array]:
    """Compress frames losslessly. Consecutive frames differ little, so zstd compresses them in chunks.

    Args:
        frames: A uint8 array with one frame per row.
        rows: The indices of the frames to compress. The default is all.
        level: The zstd compression level.

    Returns:
        The concatenated chunks as `bytes`, their `sizes`, and the `shape` of `frames[rows]`.
    """
    rows = np.arange(len(frames)) if rows is None else rows
    options: dict[int, int] = {
        zstd.CompressionParameter.compression_level: level,
        zstd.CompressionParameter.window_log: _WINDOW_BITS,
    }
    chunks = [
        zstd.compress(frames[rows[start : start + _FRAMES_PER_CHUNK]].data, options=options)
        for start in range(0, len(rows), _FRAMES_PER_CHUNK)
    ]
    return {
        "bytes": np.frombuffer(b"".join(chunks), np.uint8),
        "sizes": np.array([len(chunk) for chunk in chunks], np.int32),
        "shape": np.array([len(rows), *frames.shape[1:]], np.int32),
    }


def iterate_frame_chunks(compressed: Mapping[str, Array]) -> Iterator[Array]:
    """Yield each chunk of the output of `compress_frames` as flat pixels. Raises `ZstdError` if one is corrupt."""
    for start, stop in pairwise([0, *np.cumsum(compressed["sizes"])]):
        yield np.frombuffer(zstd.decompress(compressed["bytes"][start:stop].data), np.uint8)


def decompress_frames(compressed: Mapping[str, Array]) -> Array:
    """Return the frames that `compress_frames` compressed. Raises `ZstdError` if a chunk is corrupt."""
    frames = np.empty(compressed["shape"], np.uint8)
    unfilled_pixels = frames.reshape(-1)
    for chunk in iterate_frame_chunks(compressed):
        unfilled_pixels[: len(chunk)] = chunk
        unfilled_pixels = unfilled_pixels[len(chunk) :]
    return frames
