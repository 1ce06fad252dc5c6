"""The Q-distillation paper's codec: 64 floats per frame, and a decoder that counts as memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import grad
from torch.nn import functional

from corl_agents.adam import Adam
from corl_agents.atari.dueling import load_network
from corl_agents.compilation.step import CompiledStep, should_compile
from corl_agents.networks import Params, clone
from corl_bench import Memory, Task
from corl_bench.utils.arrays import Array

_LATENT_SIZE = 64
_BATCH_SIZE, _LEARNING_RATE = 25, 5e-4  # From the paper.
_STEP_DIVISOR = 8
"""Without early stopping, the autoencoder is trained for an eighth of the task's steps."""
_VALIDATION_INTERVAL, _MAX_VALIDATION_FRAMES = 1_000, 2_000
_MIN_RELATIVE_IMPROVEMENT, _MAX_STALLED_VALIDATIONS = 0.01, 5
_INFERENCE_BATCH_SIZE = 64
_LAYERS = ((1, 16, 8, 4), (16, 32, 4, 2), (32, 32, 3, 1))  # in, out, kernel, stride; the decoder mirrors them
_FEATURE_SHAPE = (32, 7, 7)
_PIXEL_SCALE = 32.0
"""Frames are modelled as differences from the mean frame, in units of this many grey levels."""


def _init_params(rng: torch.Generator) -> Params:
    def sample_normal(fan_in: int, *shape: int) -> Tensor:
        return torch.randn(shape, generator=rng, device=rng.device) / math.sqrt(fan_in)

    feature_count = math.prod(_FEATURE_SHAPE)
    params = {"encoder.linear": sample_normal(feature_count, _LATENT_SIZE, feature_count)}
    params["decoder.linear"] = sample_normal(_LATENT_SIZE, feature_count, _LATENT_SIZE)
    for i, (inputs, outputs, size, stride) in enumerate(_LAYERS):
        params[f"encoder.weight{i}"] = sample_normal(inputs * size**2, outputs, inputs, size, size)
        params[f"decoder.weight{i}"] = sample_normal(outputs * (size // stride) ** 2, outputs, inputs, size, size)
        params[f"encoder.bias{i}"] = torch.zeros(outputs, device=rng.device)
        params[f"decoder.bias{i}"] = torch.zeros(inputs, device=rng.device)
    return load_network(params, rng.device)


def _encode(params: Params, x: Tensor) -> Tensor:
    for i, (*_, stride) in enumerate(_LAYERS):
        x = torch.relu(functional.conv2d(x, params[f"encoder.weight{i}"], params[f"encoder.bias{i}"], stride))
    return functional.linear(x.flatten(1), params["encoder.linear"])


def _decode(params: Params, codes: Tensor) -> Tensor:
    x = functional.linear(codes, params["decoder.linear"]).view(-1, *_FEATURE_SHAPE)
    for i, (*_, stride) in reversed(list(enumerate(_LAYERS))):
        x = functional.conv_transpose2d(x.relu(), params[f"decoder.weight{i}"], params[f"decoder.bias{i}"], stride)
    return x


def _compute_error(params: Params, x: Tensor) -> Tensor:
    return (_decode(params, _encode(params, x)) - x).square().mean()


class TrainingOutcome(NamedTuple):
    """The weights with the lowest validation error, that error, and the total number of updates."""

    params: Params
    validation_error: float
    step_count: int


def train_until_plateau(
    params: Params, train: Callable[[int], None], compute_validation_error: Callable[[], float], max_steps: int
) -> TrainingOutcome:
    """Train with early stopping, and validate every `_VALIDATION_INTERVAL` updates and after the last.

    Training stops after `_MAX_STALLED_VALIDATIONS` consecutive validations that are not `_MIN_RELATIVE_IMPROVEMENT`
    below the last one that was.

    Args:
        params: The weights, which `train` updates in place.
        train: Makes the given number of updates.
        compute_validation_error: Returns the held-out error of the current `params`.
        max_steps: The limit on the number of updates.
    """
    best_params, best_error = params, math.inf
    target_error, stalled_count, step_count = math.inf, 0, 0
    while step_count < max_steps and stalled_count < _MAX_STALLED_VALIDATIONS:
        interval = min(_VALIDATION_INTERVAL, max_steps - step_count)
        train(interval)
        step_count, error = step_count + interval, compute_validation_error()
        if error < best_error:
            best_params, best_error = clone(params), error
        if error < target_error:
            target_error, stalled_count = (1 - _MIN_RELATIVE_IMPROVEMENT) * error, 0
        else:
            stalled_count += 1
    return TrainingOutcome(best_params, best_error, step_count)


def make_encoder(frames: Array, task: Task, *, early_stopping: bool = False) -> Callable[[Array], Memory]:
    """Train an autoencoder on `frames`, and return a function from frame indices to their codes and the decoder.

    Args:
        frames: The uint8 frames of a game, in dataset order.
        task: Provides the seed, the device and the step count.
        early_stopping: Whether to train until the held-out error stops falling, for at most `task.steps` updates. The
            update count and that error, in grey levels, are then reported. Otherwise the update count is fixed.
    """
    rng, max_steps = np.random.default_rng(task.seed), task.steps if early_stopping else task.steps // _STEP_DIVISOR
    # The last frames are held out, since a random subset would have near duplicates among the training frames.
    validation_count = min(_MAX_VALIDATION_FRAMES, math.ceil(len(frames) / 10)) if early_stopping else 0
    training_count = len(frames) - validation_count
    mean = frames[rng.integers(training_count, size=1_000)].mean(0).round().astype(np.uint8)
    params = _init_params(torch.Generator(task.device).manual_seed(task.seed))
    optimizer = Adam(params, _LEARNING_RATE)

    def standardize_frames(rows: Array | slice) -> Tensor:
        return torch.from_numpy((frames[rows].astype(np.float32) - mean) / _PIXEL_SCALE)[:, None].to(task.device)

    def update(x: Tensor) -> tuple[()]:
        optimizer.step(grad(_compute_error)(params, x))
        return ()

    train_step = CompiledStep(update, compile=should_compile(None, max_steps), traceable=True)

    def train(step_count: int) -> None:
        for _ in range(step_count):
            train_step(standardize_frames(rng.integers(training_count, size=_BATCH_SIZE)))

    def compute_validation_error() -> float:
        starts = range(training_count, len(frames), _INFERENCE_BATCH_SIZE)
        batches = (standardize_frames(slice(start, start + _INFERENCE_BATCH_SIZE)) for start in starts)
        return sum(float(_compute_error(params, x)) * len(x) for x in batches) / validation_count

    if early_stopping:
        params, error, step_count = train_until_plateau(params, train, compute_validation_error, max_steps)
        task.report(task.steps, autoencoder_steps=step_count, autoencoder_rmse=_PIXEL_SCALE * math.sqrt(error))
    else:
        train(max_steps)
    codes = np.empty((len(frames), _LATENT_SIZE), np.float32)
    for start in range(0, len(frames), _INFERENCE_BATCH_SIZE):
        rows = slice(start, start + _INFERENCE_BATCH_SIZE)
        codes[rows] = _encode(params, standardize_frames(rows)).cpu().numpy()
    decoder = {name: tensor for name, tensor in params.items() if name.startswith("decoder")}
    return lambda rows: {"codes": codes[rows], "decoder": decoder, "mean": mean}


def decode_frames(stored: Memory) -> Array:
    """Return the uint8 reconstruction of the frames in `stored`, the output of an encoder from `make_encoder`."""
    decoder, codes = load_network(stored["decoder"]), torch.tensor(stored["codes"])
    frames = np.empty((len(codes), *stored["mean"].shape), np.uint8)
    for start in range(0, len(codes), _INFERENCE_BATCH_SIZE):
        rows = slice(start, start + _INFERENCE_BATCH_SIZE)
        pixels = _decode(decoder, codes[rows])[:, 0].numpy() * _PIXEL_SCALE + stored["mean"]
        frames[rows] = pixels.round().clip(0, 255)
    return frames
