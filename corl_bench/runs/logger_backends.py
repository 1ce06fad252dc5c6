"""Writes a run's scalars to TensorBoard or to Weights & Biases."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from corl_bench.errors import UsageError, unknown_name
from corl_bench.results.schema import RunRecord

ScalarWriter = Callable[[int, dict[str, float]], None]
"""Receives a step, which may be below an earlier one, and the scalars at that step by tag."""


@contextmanager
def _open_tensorboard(run_directory: Path, record: RunRecord) -> Iterator[ScalarWriter]:
    from tensorboard.summary import Writer

    for path in run_directory.glob("events.out.tfevents.*"):  # They hold steps that a resumed run repeats.
        path.unlink()
    with closing(Writer(str(run_directory))) as writer:

        def write_scalars(step: int, scalars: dict[str, float]) -> None:
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, step)

        yield write_scalars


@contextmanager
def _open_wandb(run_directory: Path, record: RunRecord) -> Iterator[ScalarWriter]:
    import wandb

    group = f"{record.agent.label} on {record.sequence.name} {record.sequence.quality}"
    config = record.model_dump(mode="json", include={"agent", "settings", "task_order"})
    try:
        wandb_run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "corl-bench"),
            name=f"{group}, seed {record.settings.seed}",
            group=os.environ.get("WANDB_RUN_GROUP", group[:128]),  # The server refuses a longer one.
            config={**config, "sequence": record.sequence.name, "quality": record.sequence.quality},
            reinit="create_new",  # This leaves `wandb.run` to the user's own code.
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UsageError(f"Cannot start a W&B run: {error} To log to disk, set WANDB_MODE=offline.") from None
    with wandb_run:
        wandb_run.define_metric("*", step_metric="step")
        yield lambda step, scalars: wandb_run.log({**scalars, "step": step})


BACKENDS: dict[str, Callable[[Path, RunRecord], AbstractContextManager[ScalarWriter]]] = {
    "tensorboard": _open_tensorboard,
    "wandb": _open_wandb,
}
"""By logger name, which is also the name of the package that the backend needs."""


def validate_logger_name(name: str | None) -> None:
    """Raise `UsageError` unless `name` is None, or a backend whose package is installed."""
    if name is None:
        return
    if not isinstance(name, str) or name not in BACKENDS:
        raise unknown_name("logger", name, BACKENDS)
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:  # A directory of logs with that name counts as a namespace package.
        raise UsageError(f"The logger {name} needs its package: pip install {name}")
