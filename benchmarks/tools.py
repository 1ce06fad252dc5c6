"""Times `corl-bench --help`, `leaderboard` and `sweep`. docs/performance.md has the figures.

python benchmarks/tools.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import corl_bench
from corl_bench.results.loading import load_results
from corl_bench.tables.shipped import get_reference_directory

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "agents" / "examples"


def time_command(*arguments, repeat_count=1):
    """Return the median seconds of `corl-bench` with `arguments`."""

    def time_one_run():
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "corl_bench", *map(str, arguments)], check=True, capture_output=True)
        return time.perf_counter() - start_time

    return statistics.median(time_one_run() for _ in range(repeat_count))


def write_1000_results(directory):
    """Write 1,000 copies of shipped results into `directory`, without curves, as table rows of five seeds."""
    shipped_results = load_results(get_reference_directory())
    for index in range(1000):
        result = shipped_results[index // 5 % len(shipped_results)]
        changes = {
            "agent": result.agent.model_copy(update={"name": f"agent-{index // 5}"}),
            "settings": result.settings.model_copy(update={"seed": index % 5, "curves": 0}),
            "stages": [stage.model_copy(update={"curve": []}) for stage in result.stages],
        }
        result.model_copy(update=changes).save(directory / str(index) / "result.json")


def time_sweep(directory, job_count):
    """Return the seconds of a two-seed sweep into `directory` with `job_count` parallel jobs."""
    for task in corl_bench.make_sequence("cheetah-vel", "M-R"):
        task.prepare()
    lines = [
        f"agents = ['{EXAMPLE_DIRECTORY}/numpy_agent.py:Ridge']",
        "sequences = ['cheetah-vel']",
        "qualities = ['M-R']",
    ]
    (directory / "sweep.toml").write_text("\n".join([*lines, "seeds = [0, 1]"]))
    return time_command(
        "sweep", directory / "sweep.toml", "--jobs", job_count, "--out", directory / f"runs-{job_count}"
    )


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_1000_results(Path(temporary_directory, "results"))
        serial, parallel = (time_sweep(Path(temporary_directory), job_count) for job_count in (1, 2))
        leaderboard_seconds = time_command("leaderboard", Path(temporary_directory, "results"), repeat_count=3)
        rows = [
            ["`corl-bench --help`", f"{time_command('--help', repeat_count=5):.2f} s"],
            ["`corl-bench leaderboard` on 1,000 results", f"{leaderboard_seconds:.2f} s"],
            [
                "A sweep on two cores, against one",
                f"{serial / parallel:.2f}x ({parallel:.0f} s against {serial:.0f} s)",
            ],
        ]
    print(tabulate(rows, ["Command", "Time"], "pipe"))


if __name__ == "__main__":
    main()
