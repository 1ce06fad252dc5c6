"""Times what a user waits for, on all cores (Linux). docs/performance.md has the figures.

python benchmarks/waiting.py [NAME ...] --baseline CHECKOUT

CHECKOUT is a checkout of the release to compare with. It runs on this interpreter and its libraries.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import corl_bench

PROJECT_DIRECTORY = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = (".", "agents", "datasets")


def time_in_checkout(checkout, make_command):
    """Return the seconds of `make_command(checkout, directory)`, with no dataset, run or compiled graph stored."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(checkout / name) for name in PACKAGE_DIRECTORIES),
            "MINARI_DATASETS_PATH": f"{directory}/datasets",
            "TORCHINDUCTOR_CACHE_DIR": f"{directory}/graphs",
            "TMPDIR": directory,  # PyTorch keeps its precompiled headers there.
        }
        command, start_time = make_command(checkout, Path(directory)), time.perf_counter()
        subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start_time


def make_dataset_command(checkout, directory):
    return [sys.executable, "-m", "corl_bench", "datasets", "build", "cheetah-vel", "--quality", "M-R"]


def make_demo_command(checkout, directory):
    binary_directory = Path(sys.executable).parent
    return ["make", "--file", checkout / "Makefile", "--assume-old=.venv/.installed", f"BIN={binary_directory}", "demo"]


def make_check_command(checkout, directory):
    agent_source = (PROJECT_DIRECTORY / "README.md").read_text().partition("# my_agent.py")[2].partition("```")[0]
    (directory / "my_agent.py").write_text(agent_source)
    class_name = agent_source.partition("class ")[2].partition(":")[0]
    return [sys.executable, "-m", "corl_bench", "check", f"my_agent.py:{class_name}"]


COMPARISONS = {"datasets": (make_dataset_command, 1), "demo": (make_demo_command, 1), "check": (make_check_command, 3)}
"""Name -> the function that makes the command, and the number of interleaved rounds."""


def compare_checkouts(name, baseline):
    """Return the table row of one of `COMPARISONS`."""
    make_command, round_count = COMPARISONS[name]
    checkouts = PROJECT_DIRECTORY.absolute(), baseline.absolute()
    rounds = [[time_in_checkout(checkout, make_command) for checkout in checkouts] for _ in range(round_count)]
    seconds, baseline_seconds = map(statistics.median, zip(*rounds, strict=True))
    return [name, f"{seconds:.1f} s", f"{baseline_seconds:.1f} s", f"{baseline_seconds / seconds:.2f}x"]


def measure_overhead():
    """Return a table of a long run's seconds. Its episodes are timed afterwards, with the final policies."""
    import corl_agents

    agent, sequence = corl_agents.make("anchor-shared"), corl_bench.make_sequence("ant-dir-long")
    for task in sequence:
        task.prepare(progress=False)
    with sequence[0].make_env() as env, tempfile.TemporaryDirectory() as directory:
        task = corl_bench.Task(0, len(sequence), env.observation_space, env.action_space, 1000, 0, sequence.budget())
        agent.configure_for_track("long").learn(task, sequence[0].load_dataset(), {})  # Fills the compile cache.
        start_time = time.perf_counter()
        result = corl_bench.run(agent, sequence, out=directory, progress=False)
        total_seconds, saved_run = time.perf_counter() - start_time, corl_bench.SavedRun(directory)
        start_time = time.perf_counter()
        for index in range(len(sequence)):
            corl_bench.evaluate_policy(saved_run.policy(index), sequence, index)
        episode_seconds = (time.perf_counter() - start_time) * (2 * len(sequence) - 1) / len(sequence)
    learn_seconds = sum(stage.learn_seconds for stage in result.stages)
    overhead_seconds = total_seconds - learn_seconds - episode_seconds
    cells = [f"{seconds:.0f} s" for seconds in (total_seconds, learn_seconds, episode_seconds, overhead_seconds)]
    headers = ["Long run", "Learning", "Episodes", "Overhead", "Overhead over learning"]
    return tabulate([[*cells, f"{overhead_seconds / learn_seconds:.0%}"]], headers, "pipe")


def main():
    names = [*COMPARISONS, "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=names, help="Benchmarks to run. Default: all.")
    parser.add_argument("--baseline", type=Path, required=True, help="A checkout of the release to compare with.")
    arguments = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # As in a worker, so that both use one compiled graph.
    for name in arguments.names or names:
        if name == "overhead":
            print(measure_overhead(), end="\n\n", flush=True)
        else:
            table = tabulate([compare_checkouts(name, arguments.baseline)], ["", "Time", "Baseline", "Ratio"], "pipe")
            print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
