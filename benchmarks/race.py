"""Times corl_bench and its baselines on one core (Linux). docs/performance.md has the method and the figures.

python benchmarks/race.py [NAME ...] [--out DIRECTORY]
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import dataset_workloads
import distillation
import psutil
import selection
from tabulate import tabulate
from workloads import (
    WorkloadConfig,
    make_corl_bench_workload,
    make_d3rlpy_workload,
    make_jax_workload,
    make_peak_workload,
)

import corl_bench
from corl_bench.workers.forkserver import WORKER_ENVIRONMENT

ROUND_COUNT = 5
STANDARD_CONFIG, LARGE_DATASET_CONFIG = WorkloadConfig(), WorkloadConfig(row_count=2_000_000)
LARGE_NETWORK_CONFIG = WorkloadConfig(observation_size=17, action_size=6, hidden_size=256, batch_size=1024)
RUN_COMMAND = (sys.executable, "-m", "corl_bench", "run", "--quality", "M-R")
MINIMAL_OPTIONS = ("--steps", "12", "--episodes", "1", "-o", "compile=true")
"""A run with these builds the datasets and fills the compile cache."""
ALL_CORES = os.sched_getaffinity(0)
GPU_BENCHMARKS = ("cuda", "seed-runs")


def serve_workload(connection, factory, arguments):
    """Reply to each repeat count from `connection` with the rate of `factory(*arguments)`. A count of 0 returns."""
    workload = factory(*arguments)
    while repeat_count := connection.recv():
        connection.send(repeat_count / workload(repeat_count))


@contextmanager
def start_workload_process(factory, *arguments):
    """Run `factory(*arguments)` in a new process, and yield a function from a repeat count to repeats per second."""
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=serve_workload, args=(child_connection, factory, arguments), daemon=True)
    process.start()
    child_connection.close()
    yield lambda repeat_count: connection.send(repeat_count) or connection.recv()
    connection.send(0)
    process.join()


def measure_rates(workloads, *arguments, warm_up_count=100):
    """Return each workload's median repeats per second over `ROUND_COUNT` interleaved rounds.

    Args:
        workloads: Workload factory -> its repeat count per round.
        *arguments: The arguments of every factory.
        warm_up_count: Number of untimed repeats, during which a workload compiles.
    """
    with ExitStack() as stack:
        timers = [stack.enter_context(start_workload_process(factory, *arguments)) for factory in workloads]
        for timer in timers:
            timer(warm_up_count)
        counts = workloads.values()
        rounds = [[timer(count) for timer, count in zip(timers, counts, strict=True)] for _ in range(ROUND_COUNT)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def measure_command(command):
    """Return the seconds that `command` takes and the peak resident bytes of its process tree. Exit if it fails."""
    start_time, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed with exit code {process.returncode}.")
    return time.perf_counter() - start_time, peak_bytes


def format_row(label, rates, scale=1, decimals=0):
    """Return the cells `label`, each of `rates` times `scale`, and the ratio of the first rate to each other one."""
    ratios = (f"{rates[0] / rate:.2f}x" for rate in rates[1:])
    return [label, *(f"{scale * rate:,.{decimals}f}" for rate in rates), *ratios]


def render_table(rows, *headers):
    """Return `rows` as a Markdown table."""
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=["left"] + ["right"] * (len(headers) - 1))


def benchmark_updates(arguments):
    """Compare TD3+BC updates with d3rlpy, JAX and the peak rate of matrix products."""
    rows = []
    for config, count in ((STANDARD_CONFIG, 1000), (LARGE_DATASET_CONFIG, 1000), (LARGE_NETWORK_CONFIG, 200)):
        workloads = {
            make_corl_bench_workload: count,
            make_d3rlpy_workload: count // 4,
            make_jax_workload: count,
            make_peak_workload: count,
            partial(make_corl_bench_workload, bfloat16=False): count,
        }
        *rates, peak_rate, float32_rate = measure_rates(workloads, config)
        rows.append([*format_row(config, rates), f"{rates[0] / peak_rate:.0%}", f"{float32_rate:,.0f}"])
    headers = "corl_bench", "d3rlpy", "JAX", "vs d3rlpy", "vs JAX", "Fraction of peak", "corl_bench in float32"
    return render_table(rows, "TD3+BC updates/s", *headers)


def benchmark_cuda(arguments):
    """Compare TD3+BC updates on a GPU with d3rlpy, JAX and eager execution."""
    workloads = {
        make_corl_bench_workload: 4000,
        make_d3rlpy_workload: 200,
        make_jax_workload: 4000,
        partial(make_corl_bench_workload, compile=False): 200,
    }
    configs = [replace(config, device="cuda") for config in (STANDARD_CONFIG, LARGE_NETWORK_CONFIG)]
    rows = [format_row(config, measure_rates(workloads, config)) for config in configs]
    names = "d3rlpy", "JAX", "corl_bench eager"
    return render_table(rows, "TD3+BC updates/s on CUDA", "corl_bench", *names, *(f"vs {name}" for name in names))


def benchmark_seeds(arguments):
    """Compare TD3+BC updates of 20 batched seeds on `arguments.device` with one seed, and with JAX's `vmap`."""
    config, count = replace(STANDARD_CONFIG, device=arguments.device), 200 if arguments.device == "cpu" else 10_000
    batched_config = replace(config, seed_count=20)
    workloads = {
        partial(make_corl_bench_workload, batched_config): count,
        partial(make_corl_bench_workload, config): max(count, 1000),
        partial(make_jax_workload, batched_config): count,
    }
    rates = [rate * seed_count for rate, seed_count in zip(measure_rates(workloads), (20, 1, 20), strict=True)]
    headers = "20 seeds", "One seed", "JAX, 20 seeds", "vs one seed", "vs JAX"
    return render_table([format_row(config, rates)], f"TD3+BC updates/s on {arguments.device}", *headers)


def benchmark_seed_runs(arguments):
    """Compare ten batched, standard OER runs on a GPU and all cores with ten times one run on one core."""
    command = [*RUN_COMMAND, "--agent", "oer", "--sequence", arguments.sequence]
    seconds = []
    for options, cores in ((["--seeds", "0-9", "--device", "cuda"], ALL_CORES), ([], {max(ALL_CORES)})):
        os.sched_setaffinity(0, cores)
        with tempfile.TemporaryDirectory() as directory:
            measure_command([*command, *options, *MINIMAL_OPTIONS, "--out", directory])
            seconds.append(measure_command([*command, *options, "--out", arguments.out or directory])[0])
    cells = [arguments.sequence, f"{seconds[0]:.0f} s", f"{seconds[1]:.0f} s", f"{10 * seconds[1] / seconds[0]:.1f}x"]
    return render_table([cells], "Standard OER runs", "Ten on a GPU", "One on a core", "Ratio per run")


def benchmark_methods(arguments):
    """Compare the reference agents on the third of five tasks, whose cost is the mean over the sequence."""
    names = "oer", "anchor", "er", "random+agem", "random+gem", "ewc", "si", "packnet", "transition-replay", "finetune"
    workloads = {partial(make_corl_bench_workload, agent_name=name, task_index=2): 600 for name in names}
    rates = measure_rates(workloads, STANDARD_CONFIG)
    rows = [[name, f"{rate:.0f}", f"{rates[0] / rate:.2f}x"] for name, rate in zip(names, rates, strict=True)]
    return render_table(rows, "Agent", "Updates/s", "Time relative to OER")


def benchmark_selectors(arguments):
    """Time each selector on two dataset sizes."""
    from corl_agents.registry import SELECTORS

    def time_selector(name, config):
        with start_workload_process(selection.make_selector_workload, config, name) as timer:
            return f"{1 / timer(1):.2f}"

    configs = STANDARD_CONFIG, LARGE_DATASET_CONFIG
    rows = [[name, *(time_selector(name, config) for config in configs)] for name in SELECTORS]
    return render_table(rows, "Seconds to select", *(f"{config.row_count:,} rows" for config in configs))


def benchmark_sac(arguments):
    """Compare SAC updates with Stable-Baselines3."""
    workloads = {dataset_workloads.make_corl_bench_sac_workload: 400, dataset_workloads.make_sb3_sac_workload: 100}
    rows = [format_row(f"Batch {batch_size:,}", measure_rates(workloads, batch_size)) for batch_size in (256, 1024)]
    return render_table(rows, "SAC updates/s", "corl_bench", "Stable-Baselines3", "Ratio")


def benchmark_envs(arguments):
    """Compare vector env steps with Gymnasium's `SyncVectorEnv`."""
    rows = []
    factories = [dataset_workloads.make_corl_bench_env_workload, dataset_workloads.make_gymnasium_env_workload]
    for sequence_name, num_envs in itertools.product(dataset_workloads.GYMNASIUM_ENVS, (10, 100)):
        rates = measure_rates(dict.fromkeys(factories, 4000 // num_envs), sequence_name, num_envs, warm_up_count=10)
        rows.append(format_row(f"{sequence_name}, {num_envs} envs", rates, num_envs))
    return render_table(rows, "Env steps/s", "corl_bench", "SyncVectorEnv", "Ratio")


def benchmark_loading(arguments):
    """Compare dataset loading with Minari's reader."""
    rows = []
    workloads = {dataset_workloads.make_corl_bench_load_workload: 3, dataset_workloads.make_minari_load_workload: 1}
    for sequence_name, quality in (("cheetah-vel", "M"), ("walker-par", "M-R"), ("pong-upndown", "M")):
        rates = measure_rates(workloads, sequence_name, quality, warm_up_count=1)
        rows.append(format_row(f"{sequence_name} {quality}", rates, scale=60, decimals=1))
    return render_table(rows, "Loads per minute", "corl_bench", "Minari", "Ratio")


def benchmark_distillation(arguments):
    """Compare Q-distillation with a plain PyTorch loop."""
    rows, factories = [], [distillation.make_corl_bench_workload, distillation.make_pytorch_workload]
    for config in (distillation.WorkloadConfig(), distillation.WorkloadConfig("atlantis-breakout", batch_size=60)):
        rates = measure_rates(dict.fromkeys(factories, config.update_count), config, warm_up_count=10)
        rows.append(format_row(config, rates, 2 * config.batch_size))
    return render_table(rows, "Distillation samples/s", "corl_bench", "Plain PyTorch", "Ratio")


def benchmark_run(arguments):
    """Compare a standard OER run on `arguments.sequence` with the time that d3rlpy needs for its updates alone."""
    sequence = corl_bench.make_sequence(arguments.sequence, "M-R")
    command, env = [*RUN_COMMAND, "--agent", "oer", "--sequence", sequence.name], sequence[0].make_env()
    config = WorkloadConfig(env.observation_space.shape[0], env.action_space.shape[0])
    with tempfile.TemporaryDirectory() as directory:
        # Building the datasets and filling the compile cache happen once per machine, and are not timed.
        for task in sequence:
            task.load_dataset()
        minimal_command = [*command, *MINIMAL_OPTIONS, "--out"]
        measure_command([*minimal_command, f"{directory}/warm-up"])
        overhead_seconds, _ = measure_command([*minimal_command, f"{directory}/overhead"])
        with start_workload_process(make_d3rlpy_workload, config) as d3rlpy_timer:
            d3rlpy_timer(100)
            initial_rate = d3rlpy_timer(2000)
            seconds, peak_bytes = measure_command([*command, "--out", arguments.out or directory])
            d3rlpy_rate = statistics.harmonic_mean([initial_rate, d3rlpy_timer(2000)])
    d3rlpy_seconds = len(sequence) * sequence.steps / d3rlpy_rate
    cells = {
        "Standard OER run": sequence.name,
        "corl_bench": f"{seconds:.0f} s",
        "d3rlpy's updates alone": f"{d3rlpy_seconds:.0f} s",
        "Ratio": f"{d3rlpy_seconds / seconds:.2f}x",
        "Overhead": f"{overhead_seconds / (seconds - overhead_seconds):.0%}",
        "Peak memory": f"{peak_bytes / 2**30:.2f} GiB",
    }
    return render_table([cells.values()], *cells)


def benchmark_atari_run(arguments):
    """Time a standard q-distill run, including the build of any missing dataset."""
    command = [*RUN_COMMAND, "--agent", "q-distill", "--sequence", "pong-upndown"]
    with tempfile.TemporaryDirectory() as directory:
        seconds, peak_bytes = measure_command([*command, "--out", arguments.out or directory])
    cells = ["pong-upndown M-R", f"{seconds:.0f} s", f"{peak_bytes / 2**30:.2f} GiB"]
    return render_table([cells], "Standard q-distill run", "Time", "Peak memory")


def benchmark_scaling(arguments):
    """Time a dataset build and an OER run at three sizes. Each builds its own dataset; compilation is not timed."""
    rows, script_path = [], Path(__file__).with_name("scaling.py")
    for row_count, task_count in ((200_000, 2), (2_000_000, 2), (200_000, 20)):
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, str(script_path), directory, str(row_count), str(task_count)]
            build_cost, _, run_cost = (measure_command([*command, phase]) for phase in ("build", "compile", "run"))
        cells = [f"{seconds:.0f} s, {peak_bytes / 2**30:.2f} GiB" for seconds, peak_bytes in (build_cost, run_cost)]
        rows.append([f"{task_count} tasks of {row_count:,} rows", *cells])
    return render_table(rows, "Time and peak memory", "Building one dataset", "OER run")


def benchmark_long_scaling(arguments):
    """Compare the time and the peak memory of a run on 200 tasks of the long track with those on 20."""
    for task in corl_bench.make_sequence("ant-dir-long"):
        task.prepare(progress=False)
    script_path = str(Path(__file__).with_name("long_scaling.py"))
    costs = [measure_command([sys.executable, script_path, str(task_count)]) for task_count in (200, 20)]
    seconds, peak_bytes = zip(*costs, strict=True)
    rows = [format_row("Seconds", seconds), format_row("Peak GiB", peak_bytes, 2**-30, 2)]
    return render_table(rows, "anchor-shared", "200 tasks", "20 tasks", "Ratio")


BENCHMARKS = {
    "updates": benchmark_updates,
    "run": benchmark_run,
    "methods": benchmark_methods,
    "selectors": benchmark_selectors,
    "sac": benchmark_sac,
    "envs": benchmark_envs,
    "loading": benchmark_loading,
    "distillation": benchmark_distillation,
    "atari-run": benchmark_atari_run,
    "scaling": benchmark_scaling,
    "long-scaling": benchmark_long_scaling,
    "seeds": benchmark_seeds,
    "cuda": benchmark_cuda,
    "seed-runs": benchmark_seed_runs,
}
"""Name -> a function from the parsed command-line arguments to a Markdown table."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", choices=BENCHMARKS, help="Benchmarks to run. Default: those that need no GPU."
    )
    parser.add_argument("--sequence", default="ant-dir", help="Sequence of the run benchmark.")
    parser.add_argument("--device", default="cpu", help="Device of the seeds benchmark.")
    parser.add_argument("--out", help="Output directory of run and atari-run. It must not already contain that run.")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(ALL_CORES)})
    os.environ.update(WORKER_ENVIRONMENT)  # The baselines get the workers' thread and allocator settings.
    for name in arguments.names or [name for name in BENCHMARKS if name not in GPU_BENCHMARKS]:
        print(BENCHMARKS[name](arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
