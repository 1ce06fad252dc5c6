"""A short anchor-shared run on the tasks of ant-dir-long, repeated. `race.py long-scaling` times this script.

python benchmarks/long_scaling.py TASK_COUNT
"""

import sys
from dataclasses import replace
from itertools import cycle, islice

import corl_agents
import corl_bench

STEPS, EPISODES = 20, 1
"""So few that any cost that grows with the number of tasks stands out."""

if __name__ == "__main__":
    standard_sequence = corl_bench.make_sequence("ant-dir-long")
    tasks = tuple(islice(cycle(standard_sequence), int(sys.argv[1])))
    sequence = replace(standard_sequence, name="scaling", tasks=tasks)
    corl_bench.run(corl_agents.make("anchor-shared"), sequence, steps=STEPS, episodes=EPISODES)
