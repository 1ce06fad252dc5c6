"""The entry points that train and evaluate an agent."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any

from corl_bench.core.agent import Agent
from corl_bench.core.budget import Budget
from corl_bench.errors import CorlError, UsageError
from corl_bench.results.schema import Result
from corl_bench.runs.execution import announce
from corl_bench.runs.logger_backends import validate_logger_name
from corl_bench.runs.preloading import ForkServerPool
from corl_bench.runs.seed_batches import execute_seed_batch, group_seeds
from corl_bench.runs.spec import RunSpec, SerializedAgent, resolve_settings
from corl_bench.sequences.spec import TaskSequence


def run(
    agent: Agent,
    sequence: TaskSequence,
    *,
    seed: int = 0,
    steps: int | None = None,
    budget: Budget | str | None = None,
    episodes: int | None = None,
    out: str | os.PathLike[str] | None = None,
    isolate: bool = True,
    device: str = "cpu",
    curves: bool | int = False,
    full_matrix: bool | None = None,
    task_labels: bool = True,
    timeout: float | None = None,
    progress: bool = True,
    logger: str | None = None,
) -> Result:
    """Train and evaluate `agent` on `sequence`, or return or resume a run in `out` whose inputs are unchanged.

    Args:
        agent: An object with `learn` and `policy`.
        sequence: From `make_sequence` or `custom_sequence`.
        seed: The seed from which every other seed derives.
        steps: Gradient updates per task. Here and below, None means the sequence's standard value.
        budget: A tier's name or a `Budget`.
        episodes: Episodes per evaluation.
        out: The directory that holds runs. With None, nothing is stored.
        isolate: False runs the agent in this process, for a debugger. Such a result is never ranked.
        device: Passed on as `Task.device`.
        curves: Learning-curve points per task; True means 10.
        full_matrix: Whether to evaluate every task so far after each task, as is standard on the paper's track, or
            only the cells that PER and BWT need, as is standard on the long track. The scores are the same.
        task_labels: False passes `policy` a task whose `index` is None. Such results have a table of their own.
        timeout: The seconds that learning one task, or one round of evaluation, may take.
        progress: Whether to show progress on standard error.
        logger: "tensorboard" or "wandb". It receives the reported metrics and the scores from this process.

    Raises:
        CorlError: One of the subclasses in docs/protocol.md. Finished tasks are kept in `out`.
    """
    options: dict[str, Any] = {"steps": steps, "budget": budget, "episodes": episodes, "curves": curves}
    options |= {"isolate": isolate, "device": device, "full_matrix": full_matrix, "task_labels": task_labels}
    return _run_all(agent, sequence, [seed], out=out, timeout=timeout, progress=progress, logger=logger, **options)[0]


def run_seeds(
    agent: Agent, sequence: TaskSequence, seeds: Iterable[int], *, batch_seeds: bool | None = None, **options: Any
) -> list[Result]:
    """Return the result of `run` for each of `seeds`, in their order. Each seed has its own run directory.

    Args:
        agent: An object with `learn` and `policy`.
        sequence: From `make_sequence` or `custom_sequence`.
        seeds: Distinct non-negative integers, such as `range(5)`.
        batch_seeds: Whether an agent that has `learn_batch` learns the seeds together. None means on CUDA only.
        **options: The keyword arguments of `run`, except `seed`.

    Raises:
        CorlError: As `run`, once the other seeds of the same batch have ended. The finished seeds are kept in `out`.
    """
    if "seed" in options:
        raise UsageError("run_seeds() takes seeds, not seed.")
    seed_list = list(seeds) if isinstance(seeds, Iterable) else []
    are_integers = all(isinstance(seed, Integral) and seed >= 0 for seed in seed_list)
    if not (seed_list and are_integers and len(set(seed_list)) == len(seed_list)):
        raise UsageError(f"seeds must be distinct non-negative integers, such as range(5), not {seeds!r:.100}.")
    return _run_all(agent, sequence, list(map(int, seed_list)), batch_seeds=batch_seeds, **options)


def _run_all(
    agent: Agent,
    sequence: TaskSequence,
    seeds: list[int],
    *,
    batch_seeds: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    progress: bool = True,
    logger: str | None = None,
    **options: Any,
) -> list[Result]:
    settings = resolve_settings(sequence, seed=seeds[0], **options)
    if timeout is not None and not (settings.isolate and timeout > 0):
        raise UsageError("timeout must be a positive number of seconds, and needs isolate=True.")
    validate_logger_name(logger)
    if logger == "tensorboard" and out is None:
        raise UsageError('logger="tensorboard" writes to the run\'s directory, so it needs out, such as out="runs".')
    first_spec = RunSpec(SerializedAgent.from_agent(agent, sequence.track), sequence, settings)
    if batch_seeds and not first_spec.agent.can_batch:
        raise UsageError("batch_seeds needs an agent whose class defines learn_batch, as well as any learn of its own.")
    results = []
    with (
        tempfile.TemporaryDirectory(prefix="corl-bench-") if out is None else nullcontext(out) as directory,
        ForkServerPool() as servers,
    ):
        output_directory = Path(directory).expanduser().absolute()
        for specs in group_seeds([first_spec, *map(first_spec.replace_seed, seeds[1:])], batch_seeds):
            outcomes = execute_seed_batch(
                specs, output_directory, servers, timeout=timeout, progress=progress, logger_name=logger
            )
            for spec, outcome in zip(specs, outcomes, strict=True):
                if isinstance(outcome, CorlError) and len(specs) > 1:
                    announce(f"Seed {spec.settings.seed} failed with {type(outcome).__name__}.")
            for outcome in outcomes:
                if isinstance(outcome, CorlError):
                    raise outcome
                results.append(outcome[1])
    return results
