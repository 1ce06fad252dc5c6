"""The `corl-bench` command."""

import io
import sys
import warnings

import typer

from corl_bench.cli.datasets import datasets_app
from corl_bench.cli.results import print_leaderboard, replay_run, validate_submission, write_html_report
from corl_bench.cli.runs import check_conformance, list_sequences_and_agents, run_agent
from corl_bench.cli.sweeps import run_sweep
from corl_bench.errors import CorlError, UsageError

app = typer.Typer(
    help="A benchmark for continual offline reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run_agent)
app.command("sweep")(run_sweep)
app.command("check")(check_conformance)
app.command("leaderboard")(print_leaderboard)
app.command("report")(write_html_report)
app.command("replay")(replay_run)
app.command("validate")(validate_submission)
app.command("list")(list_sequences_and_agents)
app.add_typer(datasets_app, name="datasets")


def run_app(commands: typer.Typer) -> None:
    """Run `commands`. On a `CorlError` or `OSError`, print its message and exit with 1, or 2 for a `UsageError`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A StringIO has no encoding.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            commands()
    except (CorlError, OSError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def main() -> None:
    """Entry point of the `corl-bench` console script."""
    run_app(app)
