"""A benchmark for continual offline reinforcement learning."""

from corl_bench import envs, report
from corl_bench.core.agent import Agent, Policy, Task
from corl_bench.core.budget import Budget
from corl_bench.core.computation import report_computation
from corl_bench.core.dataset import Batch, Dataset
from corl_bench.core.memory import Memory, memory_bytes
from corl_bench.core.replay_buffer import ReplayBuffer
from corl_bench.errors import (
    AgentError,
    BudgetExceeded,
    CorlError,
    DatasetError,
    EnvError,
    SimulationError,
    StorageError,
    UsageError,
)
from corl_bench.results.loading import load_results
from corl_bench.results.return_matrix import compute_bwt, compute_per
from corl_bench.results.schema import Result
from corl_bench.runs.conformance import check_agent
from corl_bench.runs.policy_evaluation import evaluate_policy
from corl_bench.runs.runner import run, run_seeds
from corl_bench.runs.saved_run import SavedRun
from corl_bench.sequences.custom import custom_sequence
from corl_bench.sequences.factory import make_sequence
from corl_bench.sequences.spec import TaskSequence, TaskSpec
from corl_bench.sweeps.scheduling import sweep
from corl_bench.tables.aggregation import aggregate
from corl_bench.tables.formats import leaderboard
from corl_bench.tables.task_records import make_dataframe

__all__ = [
    "Agent",
    "AgentError",
    "Batch",
    "Budget",
    "BudgetExceeded",
    "CorlError",
    "Dataset",
    "DatasetError",
    "EnvError",
    "Memory",
    "Policy",
    "ReplayBuffer",
    "Result",
    "SavedRun",
    "SimulationError",
    "StorageError",
    "Task",
    "TaskSequence",
    "TaskSpec",
    "UsageError",
    "aggregate",
    "check_agent",
    "compute_bwt",
    "compute_per",
    "custom_sequence",
    "envs",
    "evaluate_policy",
    "leaderboard",
    "load_results",
    "make_dataframe",
    "make_sequence",
    "memory_bytes",
    "report",
    "report_computation",
    "run",
    "run_seeds",
    "sweep",
]
