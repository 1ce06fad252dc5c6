"""The commands that run, check and list agents."""

import json
import re
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from corl_bench.errors import UsageError
from corl_bench.runs.agent_loader import get_registered_agents, load_agent
from corl_bench.runs.conformance import check_agent
from corl_bench.runs.runner import run_seeds
from corl_bench.sequences.catalog import SEQUENCE_DEFINITIONS
from corl_bench.sequences.entry_points import find_sequence_entry_points
from corl_bench.sequences.factory import make_sequence
from corl_bench.sweeps.grid import MAX_RUNS
from corl_bench.tables.formats import leaderboard
from corl_bench.utils.formatting import format_bytes

_DEFAULT_HELP = "Default: the sequence's standard."
_AGENT_HELP = "A name from `list`, module:Class or file.py:Class."
AgentOptions = Annotated[list[str] | None, Option("--option", "-o", help="Agent option, as NAME=VALUE. Repeatable.")]
LoggerOption = Annotated[str | None, Option(help="Send metrics and scores to tensorboard or wandb.")]
_TaskLabelsOption = Annotated[bool, Option(help="--no-task-labels hides the task's index from the policy.")]


def run_agent(
    agent: Annotated[str, Option(help=_AGENT_HELP)],
    sequence: Annotated[str, Option(help="A name from `list`, or a sequence file.")],
    quality: Annotated[str, Option(help="Dataset quality: M, M-R or E.")] = "M",
    seed: Annotated[int | None, Option(help="The run's seed. Default: 0.")] = None,
    seeds: Annotated[str | None, Option(help="One run per seed, such as 0-4 or 0,2,5-7.")] = None,
    batch_seeds: Annotated[
        bool | None, Option(help="Learn the seeds together, if the agent has learn_batch. Default: on CUDA only.")
    ] = None,
    option: AgentOptions = None,
    steps: Annotated[int | None, Option(help=f"Gradient updates per task. {_DEFAULT_HELP}")] = None,
    budget: Annotated[str | None, Option(help=f"A tier, or BASE+PER_TASK in bytes. {_DEFAULT_HELP}")] = None,
    episodes: Annotated[int | None, Option(help=f"Episodes per evaluation. {_DEFAULT_HELP}")] = None,
    order: Annotated[str | None, Option(help="Task indices from 0, such as 4,3,2,1,0.")] = None,
    out: Annotated[Path, Option(help="Output directory.")] = Path("runs"),
    device: Annotated[str, Option(help="Passed to the agent, such as cuda.")] = "cpu",
    curves: Annotated[int, Option(help="Learning-curve points per task.")] = 0,
    full_matrix: Annotated[
        bool | None, Option(help="Evaluate every task so far after each task. Default: on the paper's track only.")
    ] = None,
    task_labels: _TaskLabelsOption = True,
    timeout: Annotated[float | None, Option(help="Time limit per task, in seconds.")] = None,
    isolate: Annotated[bool, Option(help="--no-isolate is for debuggers; the result is not ranked.")] = True,
    logger: LoggerOption = None,
) -> None:
    """Run an agent on a sequence and print its scores. An interrupted run resumes."""
    if seed is not None and seeds is not None:
        raise UsageError("Pass --seed or --seeds, not both.")
    seed_list = [seed or 0] if seeds is None else _parse_seeds(seeds)
    tasks = make_sequence(sequence, quality, None if order is None else _parse_order(order))
    results = run_seeds(
        load_agent(agent, parse_options(option or [])),
        tasks,
        seed_list,
        batch_seeds=batch_seeds,
        steps=steps,
        budget=budget,
        episodes=episodes,
        out=out,
        isolate=isolate,
        device=device,
        curves=curves,
        full_matrix=full_matrix,
        task_labels=task_labels,
        timeout=timeout,
        logger=logger,
    )
    print(leaderboard(results))


def _parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.strip())
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(seed_range) <= MAX_RUNS:
            raise UsageError(f"--seeds takes up to {MAX_RUNS:,} seeds, as in 0-4 or 0,2,5-7, not {text!r}.")
        seeds += seed_range
    return seeds


def _parse_order(order: str) -> list[int]:
    try:
        return [int(index) for index in order.split(",")]
    except ValueError:
        raise UsageError(f"--order takes comma-separated task indices, not {order!r}.") from None


def parse_options(pairs: list[str]) -> dict[str, Any]:
    """Parse NAME=VALUE strings. A value is read as JSON, as True, False or None, or failing those as a string.

    Raises:
        UsageError: A pair has no equals sign, or a name is repeated.
    """
    options: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        name = name.replace("-", "_")
        if not equals or name in options:
            raise UsageError(f"Give each option once, as NAME=VALUE; got {pair!r}.")
        try:
            options[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            options[name] = text
    return options


def check_conformance(
    agent: Annotated[str, Argument(help=_AGENT_HELP)],
    option: AgentOptions = None,
    sequence: Annotated[str, Option(help="The sequence whose spaces and budget the check uses.")] = "cheetah-vel",
    budget: Annotated[str | None, Option(help=_DEFAULT_HELP)] = None,
    task_labels: _TaskLabelsOption = True,
) -> None:
    """Check an agent's shapes, budget, determinism and state outside its memory. Takes seconds."""
    loaded_agent = load_agent(agent, parse_options(option or []))
    report = check_agent(loaded_agent, make_sequence(sequence), budget=budget, task_labels=task_labels)
    print(report)
    raise Exit(0 if report.passed else 1)


def list_sequences_and_agents() -> None:
    """Show the sequences and the installed agents."""
    from tabulate import tabulate

    sequences = [
        [
            definition.name,
            definition.description,
            len(definition.tasks),
            ", ".join(definition.qualities),
            f"{definition.steps:,}",
            ", ".join(
                f"{tier.name} (standard, {format_bytes(tier.per_task)} per task)"
                if tier.name == definition.standard_tier and tier.per_task
                else tier.name
                for tier in definition.tiers
            ),
        ]
        for definition in SEQUENCE_DEFINITIONS.values()
    ]
    print(tabulate(sequences, ["Sequence", "", "Tasks", "Qualities", "Steps", "Budgets"]), end="\n\n")
    if registered_names := find_sequence_entry_points():
        print(textwrap.fill(f"Sequences from installed packages: {', '.join(registered_names)}.", 120), end="\n\n")
    agents = [[name, (factory.__doc__ or "").partition("\n")[0]] for name, factory in get_registered_agents().items()]
    print(tabulate([row for row in agents if row[1]], ["Agent", ""]))
    if undocumented_names := [name for name, description in agents if not description]:
        print("", textwrap.fill(f"Also: {', '.join(undocumented_names)}.", 120), sep="\n")
