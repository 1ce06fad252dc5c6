"""The commands that show and check finished runs."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Argument, Option

from corl_bench.cli.runs import AgentOptions, parse_options
from corl_bench.errors import CorlError, UsageError
from corl_bench.report import COLUMN_WIDTH, write_report
from corl_bench.runs.agent_loader import load_agent
from corl_bench.runs.saved_run import SavedRun
from corl_bench.sequences.factory import make_sequence
from corl_bench.tables.formats import FORMATS, leaderboard
from corl_bench.tables.validation import validate_results
from corl_bench.utils.formatting import split_outside_brackets

Paths = Annotated[list[Path] | None, Argument(help="Result files, or directories to search. Default: runs.")]
Reference = Annotated[bool, Option("--reference", help="Add the shipped results for the same sequences.")]
Agents = Annotated[
    list[str] | None,
    Option("--agents", help="Agents to show, separated by commas. Mine also takes each Mine[...] of yours."),
]
Labels = Annotated[list[str] | None, Option("--label", help="Rename an agent, as OLD=NEW. Repeatable.")]


def _resolve_paths(paths: list[Path] | None, *, reference: bool) -> list[Path]:
    return paths or ([] if reference and not Path("runs").exists() else [Path("runs")])


def _parse_agents(arguments: list[str] | None) -> list[str] | None:
    return [name for argument in arguments for name in split_outside_brackets(argument, ",")] if arguments else None


def _parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or []:
        old_label, *new_label_parts = split_outside_brackets(pair, "=")
        if not new_label_parts or old_label in labels:
            raise UsageError(f"Give each --label once, as OLD=NEW; got {pair!r}.")
        labels[old_label] = "=".join(new_label_parts)
    return labels


def print_leaderboard(
    paths: Paths = None,
    format: Annotated[str, Option(help=f"One of: {', '.join(FORMATS)}.")] = "terminal",
    reference: Reference = False,
    agents: Agents = None,
    labels: Labels = None,
) -> None:
    """Print tables of finished runs."""
    source = _resolve_paths(paths, reference=reference)
    print(leaderboard(source, format, reference=reference, agents=_parse_agents(agents), labels=_parse_labels(labels)))


def write_html_report(
    paths: Paths = None,
    out: Annotated[Path, Option(help="Output directory for index.html and the figures.")] = Path("report"),
    reference: Reference = False,
    agents: Agents = None,
    labels: Labels = None,
    width: Annotated[float, Option(help="Width of the figures, in inches.")] = COLUMN_WIDTH,
) -> None:
    """Write one HTML page of tables and figures, with the figures also as PNG and PDF."""
    source, agent_names = _resolve_paths(paths, reference=reference), _parse_agents(agents)
    print(write_report(source, out, reference=reference, agents=agent_names, labels=_parse_labels(labels), width=width))


def validate_submission(paths: Paths = None) -> None:
    """Check that results may be submitted to the leaderboard."""
    result_count, problems = validate_results(_resolve_paths(paths, reference=False))
    if problems:
        raise CorlError("\n  ".join(["This is not a valid submission.", *problems]))
    print(f"All {result_count} results are valid.")


def replay_run(
    directory: Annotated[Path, Argument(help="A finished run's directory, or one that contains only that run.")],
    agent: Annotated[str | None, Option(help="The run's agent, unless it is a standard one.")] = None,
    option: AgentOptions = None,
    sequence: Annotated[str | None, Option(help="The run's sequence file, unless it is a standard one.")] = None,
    quality: Annotated[str, Option(help="Dataset quality of --sequence.")] = "M",
    episodes: Annotated[int | None, Option(min=1, help="Episodes per task. Default: the run's.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Evaluation seed. Default: the run's.")] = None,
    gif: Annotated[Path | None, Option(help="Record one episode to this file, instead of evaluating.")] = None,
    task: Annotated[int, Option(help="Index of the task to record, from 0.")] = 0,
) -> None:
    """Evaluate a finished run's final policy again, or record an episode as a GIF."""
    if option and not agent:
        raise UsageError("--option needs --agent.")
    saved_run = SavedRun(
        directory,
        load_agent(agent, parse_options(option or [])) if agent else None,
        make_sequence(sequence, quality) if sequence else None,
    )
    if gif is not None:
        print(f"{gif}: return {saved_run.record(gif, task, seed=seed or 0):.1f}")
        return
    task_returns = saved_run.evaluate(episodes=episodes, seed=seed)
    for task_record, returns in zip(saved_run.result.ordered_tasks, task_returns, strict=True):
        print(f"{task_record.name}: {fmean(returns):.1f} over {len(returns)} episodes")
