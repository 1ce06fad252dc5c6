import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corl_bench.core.frames import compress_frames, decompress_frames
from corl_bench.data.episodes import Episode, Episodes


def make_numbered_episodes(lengths):
    """Return episodes of `lengths` steps in which frame k of the concatenation is filled with k + 1."""
    frames = np.arange(1, sum(lengths) + len(lengths) + 1, dtype=np.uint8)[:, None, None] * np.ones((2, 2), np.uint8)
    trajectories = np.split(frames, np.cumsum(np.add(lengths, 1))[:-1])
    return Episodes.concatenate(
        [Episode(0, states, np.zeros(len(states) - 1), np.zeros(len(states) - 1), True) for states in trajectories]
    )


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_frame_stacks_at_episode_start_are_zero_padded(lengths):
    episodes = make_numbered_episodes(lengths)
    padded_frames = [[0, 0, 0, *episode.states[:, 0, 0]] for episode in episodes]
    expected = [frames[t : t + 4] for frames, length in zip(padded_frames, lengths, strict=True) for t in range(length)]
    assert episodes.to_dataset().observations[:][:, :, 0, 0].tolist() == expected


@pytest.mark.parametrize("chunk_length", [1, 7, 256])
def test_decompress_frames_restores_frames_stored_with_any_chunk_length(monkeypatch, chunk_length):
    frames = np.random.default_rng(0).integers(256, size=(300, 3, 3), dtype=np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr("corl_bench.core.frames._FRAMES_PER_CHUNK", chunk_length)
        compressed = compress_frames(frames)
    np.testing.assert_array_equal(decompress_frames(compressed), frames)
