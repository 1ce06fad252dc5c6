"""The codecs in which Q-distillation can store frames."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from corl_agents.atari import autoencoder
from corl_bench import Memory, Task
from corl_bench.core.frames import compress_frames, decompress_frames
from corl_bench.utils.arrays import Array

Encoder = Callable[[Array], Memory]
"""Sorted frame indices -> those frames as memory."""


class Codec(NamedTuple):
    """Encodes selected frames as memory, and decodes that memory to frames."""

    make_encoder: Callable[[Array, Task], Encoder]
    """Returns an encoder, given all the frames of a task."""
    decode: Callable[[Memory], Array]


CODECS = {
    "raw": Codec(lambda frames, task: lambda rows: {"frames": frames[rows]}, lambda stored: stored["frames"]),
    "zstd": Codec(lambda frames, task: lambda rows: compress_frames(frames, rows), decompress_frames),
    "autoencoder": Codec(autoencoder.make_encoder, autoencoder.decode_frames),
}


def select_codec(name: str, *, early_stopping: bool) -> Codec:
    """Return the codec `name` of `CODECS`. `early_stopping` applies only to the autoencoder's training."""
    if name != "autoencoder":
        return CODECS[name]
    return CODECS[name]._replace(make_encoder=partial(autoencoder.make_encoder, early_stopping=early_stopping))
