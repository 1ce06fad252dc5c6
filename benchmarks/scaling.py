"""One Cheetah task, repeated, with a dataset of any size. `race.py scaling` times this script.

python benchmarks/scaling.py DIRECTORY ROW_COUNT TASK_COUNT build|compile|run
"""

import os
import sys
from dataclasses import replace

import corl_bench

STEPS, EPISODES = 2_000, 5


def main(directory, row_count, task_count, phase):
    """Run one `phase` with `directory` as the dataset root. All arguments are command-line strings."""
    os.environ["MINARI_DATASETS_PATH"] = directory
    standard_sequence = corl_bench.make_sequence("cheetah-vel", "M-R")
    task = replace(standard_sequence[0], source_options={"rows": int(row_count)})
    sequence = replace(standard_sequence, name="scaling", tasks=(task,) * int(task_count))
    if phase == "build":
        task.prepare(progress=False)
        return
    import corl_agents

    if phase == "compile":  # All tasks share one graph, so compiling for the first is sufficient.
        first_task = corl_bench.Task(0, len(sequence), *get_spaces(task), 12, 0, sequence.budget())
        corl_agents.make("oer", compile=True).learn(first_task, task.make_sample_dataset(), {})
    else:
        corl_bench.run(corl_agents.make("oer"), sequence, steps=STEPS, episodes=EPISODES, progress=False)


def get_spaces(task):
    """Return the observation space and the action space of `task`."""
    with task.make_env() as env:
        return env.observation_space, env.action_space


if __name__ == "__main__":
    main(*sys.argv[1:])
