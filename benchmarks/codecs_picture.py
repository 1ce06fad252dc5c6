"""Plots one frame per game as each codec decodes it, for docs/reference-agents.md. About 2 minutes per game.

python benchmarks/codecs_picture.py docs/codecs.png
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure

from corl_agents.atari.codecs import CODECS
from corl_bench import Task, make_sequence, memory_bytes
from corl_bench.core.budget import UNLIMITED
from corl_bench.core.memory import dumps, loads

FRAME_INDEX = 100_300
"""An arbitrary frame."""


def generate_codec_samples(sequence, spec):
    """Yield each codec's name, one decoded frame of the task `spec`, and its mean bytes per frame over the dataset."""
    frames, env = spec.load_dataset().observations.frames, spec.make_env()
    task = Task(0, 1, env.observation_space, env.action_space, sequence.steps, 0, UNLIMITED)
    for name, codec in CODECS.items():
        encode = codec.make_encoder(frames, task)
        frame_bytes = memory_bytes(encode(np.arange(len(frames)))) / len(frames)
        yield name, codec.decode(loads(dumps(encode(np.array([FRAME_INDEX])))))[0], frame_bytes


def main(output_path):
    """Save the figure to `output_path`, and print each codec's bytes per frame."""
    torch.set_num_threads(1)
    pairs = map(make_sequence, ["pong-upndown", "atlantis-breakout"])
    games = {spec.name: (pair, spec) for pair in pairs for spec in pair if spec.name in ("breakout", "upndown")}
    figure = Figure(figsize=(2 * len(games), 2.25 * len(CODECS)), layout="constrained")
    columns = figure.subplots(len(CODECS), len(games), subplot_kw={"xticks": [], "yticks": []}).T
    for column, (game, (sequence, spec)) in zip(columns, games.items(), strict=True):
        column[0].set_title(game)
        samples = generate_codec_samples(sequence, spec)
        for axes, leftmost_axes, (name, frame, frame_bytes) in zip(column, columns[0], samples, strict=True):
            axes.imshow(frame, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set_xlabel(f"{frame_bytes:,.0f} bytes per frame")
            leftmost_axes.set_ylabel(name, size="large")
            print(game, name, f"{frame_bytes:.1f}", flush=True)
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
