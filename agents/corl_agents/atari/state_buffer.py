"""Stores as many of a game's states as fit in a byte budget."""

from collections.abc import Callable
from compression import zstd

import numpy as np

from corl_agents.atari.codecs import Codec, Encoder
from corl_bench import Memory, memory_bytes
from corl_bench.core.frames import STACK_SIZE, FrameStacks
from corl_bench.utils.arrays import Array

_MIN_UTILIZATION = 0.99


def pack_states(states: FrameStacks, rows: Array, encode: Encoder) -> Memory:
    """Return `states[rows]` as memory, in dataset order. A frame that several states share is encoded once."""
    newest, history = states.newest_indices[rows], states.history_lengths[rows]
    is_used = np.zeros(len(states.frames), bool)
    for offset in range(STACK_SIZE):
        is_used[newest[history >= offset] - offset] = True
    history_by_frame = np.full(len(is_used), -1, np.int8)  # -1 where no stored state ends with the frame.
    history_by_frame[newest] = history
    return {"frames": encode(np.flatnonzero(is_used)), "marks": zstd.compress(history_by_frame[is_used].tobytes())}


def unpack_states(buffer: Memory, codec: Codec) -> FrameStacks:
    """Return the states in `buffer`, which `pack_states` made with an encoder of `codec`."""
    history_by_frame = np.frombuffer(zstd.decompress(buffer["marks"]), np.int8)
    newest = np.flatnonzero(history_by_frame >= 0)
    return FrameStacks(codec.decode(buffer["frames"]), newest, history_by_frame[newest])


def fill_capacity(pack_prefix: Callable[[int], Memory], max_count: int, capacity_bytes: int) -> Memory | None:
    """Find the number of states that fills a buffer, by interpolation search, since compressed sizes vary.

    Args:
        pack_prefix: Returns a buffer of the first n states.
        max_count: The number of available states.
        capacity_bytes: The limit on the buffer's size.

    Returns:
        A buffer within 1% of the limit, or else the largest that fits, or None if one state exceeds the limit.
    """
    low_count, low_bytes, best_buffer = 0, 0, None
    high_count, high_bytes = max_count + 1, 0
    count = min(max_count, 256)
    while low_count < count < high_count:
        buffer = pack_prefix(count)
        size = memory_bytes(buffer)
        if size > capacity_bytes:
            high_count, high_bytes = count, size
        elif size >= _MIN_UTILIZATION * capacity_bytes:
            return buffer
        else:
            low_count, low_bytes, best_buffer = count, size, buffer
        target_bytes = (1 + _MIN_UTILIZATION) / 2 * capacity_bytes
        bytes_per_state = (high_bytes - low_bytes) / (high_count - low_count) if high_bytes else low_bytes / low_count
        count = int(np.clip(low_count + (target_bytes - low_bytes) / bytes_per_state, low_count + 1, high_count - 1))
    return best_buffer
