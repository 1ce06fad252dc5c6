"""`corl-bench sweep`."""

import re
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from corl_bench.cli.runs import LoggerOption
from corl_bench.errors import CorlError, UsageError
from corl_bench.results.loading import load_results
from corl_bench.runs.logger_backends import validate_logger_name
from corl_bench.sweeps.grid import Sweep
from corl_bench.sweeps.scheduling import find_reusable_results, format_run_label, sweep
from corl_bench.tables.formats import leaderboard


def run_sweep(
    file: Annotated[Path, Argument(help="A sweep file; see docs/sweeps.md.")],
    out: Annotated[Path | None, Option(help="Output directory. Default: the file's `out`, or runs.")] = None,
    jobs: Annotated[int | None, Option(min=1, help="Number of parallel runs. Default: one per core.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the pending runs, and run nothing.")] = False,
    shard: Annotated[str | None, Option(help="I/N: run shard I of N, counted from 0 or 1.")] = None,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler to run on.")] = None,
    extend: Annotated[
        list[Path] | None, Option(help="Skip the seeds that a versioned agent's row has in these results. Repeatable.")
    ] = None,
    logger: LoggerOption = None,
) -> None:
    """Run agents x options x sequences x qualities x budgets x seeds, skipping finished runs."""
    plan = Sweep.read(file)
    plan = plan if out is None else replace(plan, out=out)
    plan = plan if logger is None else replace(plan, logger=logger)
    validate_logger_name(plan.logger)
    if shard is not None:
        if not (match := re.fullmatch(r"(\d+)/(\d+)", shard.strip())):
            raise UsageError(f"--shard takes I/N, such as 2/8, not {shard!r}.")
        plan = plan.select_shard(int(match[1]), int(match[2]))
    if extend:  # After sharding, so that shards that start at different times still divide the same runs.
        plan = plan.exclude_existing(load_results(extend))
    if dry_run:
        results = find_reusable_results(plan)
        pending = [spec for spec in plan.runs if spec.key not in results]
        summary = f"{len(pending)} of {len(plan.runs)} runs are pending in {plan.out}."
        print(*map(format_run_label, pending), summary, sep="\n")
        return
    with _connect_executor(scheduler) as executor:
        outcome = sweep(plan, jobs=jobs, executor=executor)
    if outcome.results:
        print(leaderboard(outcome.results))
    if outcome.failures:
        causes = (f"{run}\n{cause}" for run, cause in outcome.failures)
        raise CorlError("\n\n".join([f"{len(outcome.failures)} of {len(plan.runs)} runs failed.", *causes]))


@contextmanager
def _connect_executor(scheduler: str | None) -> Iterator[Executor | None]:
    """Yield an executor for the Dask scheduler at the address `scheduler`, or None to run locally."""
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(scheduler)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from None
    with client:
        yield client.get_executor(pure=False)
