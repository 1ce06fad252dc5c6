"""Evaluates saved Atari runs on more episodes than their results have, and stores the returns for the claims.

python -m leaderboard.pages.atari_evaluations RUNS
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

import corl_agents
from corl_bench.errors import CorlError, UsageError
from corl_bench.results.schema import EpisodeReturns, Record, Result
from corl_bench.runs.directories import RESULT_FILE
from corl_bench.runs.saved_run import SavedRun
from corl_bench.utils.files import write_atomically
from corl_bench.utils.formatting import get_base_name
from leaderboard.pages.queries import LEADERBOARD_DIRECTORY

EPISODE_COUNT = 50
EVALUATION_DIRECTORY = LEADERBOARD_DIRECTORY / "evaluations"
EVALUATED_AGENTS = ("q-distill", "q-distill-paper", "offline-dqn")


class Evaluation(Record):
    """The returns of a run's final policy."""

    agent: str
    """The label of the run's agent."""
    episode_returns: EpisodeReturns
    """One list per game, in the order of learning."""


def get_evaluation_path(result: Result) -> Path:
    """Return the path of the evaluation of `result`, which depends on its final memory and its episode seeds."""
    name = f"{result.stages[-1].memory_sha256[:16]}-seed-{result.settings.seed}.json"
    return EVALUATION_DIRECTORY / f"{result.sequence.name}-v{result.sequence.version}" / name


def compute_final_scores(result: Result) -> list[float]:
    """Return each game's final normalised score, from the stored evaluation of `result`, or else its own episodes."""
    path, episode_returns = get_evaluation_path(result), result.stages[-1].episode_returns
    if path.exists():
        episode_returns = Evaluation.model_validate_json(path.read_bytes()).episode_returns
    return [
        (fmean(returns) - task.references.random) / (task.references.expert - task.references.random)
        for task, returns in zip(result.ordered_tasks, episode_returns, strict=True)
    ]


def evaluate_saved_runs(runs_directory: Path) -> None:
    """Store an evaluation of each finished run of `EVALUATED_AGENTS` below `runs_directory` that has none.

    Raises:
        UsageError: if `runs_directory` has no such run.
        StorageError: if a result or a final memory is missing or corrupt.
    """
    results = {path.parent: Result.load(path) for path in sorted(runs_directory.rglob(RESULT_FILE))}
    results = {key: result for key, result in results.items() if get_base_name(result.agent.name) in EVALUATED_AGENTS}
    if not results:
        raise UsageError(f"No finished run of {', '.join(EVALUATED_AGENTS)} found in {runs_directory}.")
    for run_directory, result in results.items():
        if not (path := get_evaluation_path(result)).exists():
            agent = corl_agents.make(get_base_name(result.agent.name), **result.agent.options)
            episode_returns = SavedRun(run_directory, agent).evaluate(episodes=EPISODE_COUNT)
            evaluation = Evaluation(agent=result.agent.label, episode_returns=episode_returns)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, f"{evaluation.model_dump_json()}\n".encode())
        scores = ", ".join(f"{score:.3f}" for score in compute_final_scores(result))
        print(f"{result.agent.label} on {result.sequence.name}, seed {result.settings.seed}: {scores}", flush=True)


def main() -> None:
    """Evaluate the runs in the directory that the command line names."""
    parser = argparse.ArgumentParser(description=f"Evaluate saved Atari runs on {EPISODE_COUNT} episodes per game.")
    parser.add_argument("runs", type=Path, help="a directory of finished runs, with their memory files")
    try:
        evaluate_saved_runs(parser.parse_args().runs)
    except CorlError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
