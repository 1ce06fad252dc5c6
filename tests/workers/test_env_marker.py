"""Whom a worker's crash or timeout is attributed to."""

import os
import time

import pytest

from corl_bench.errors import AgentError, EnvError
from corl_bench.workers.env_marker import mark_env_call
from corl_bench.workers.supervisor import run_isolated


@pytest.mark.parametrize(
    ("during_call", "after_call", "timeout", "error_class", "message"),
    [
        (lambda: os._exit(3), None, None, EnvError, r"exited with code 3 in the env Toy-v0, in step\(\)"),
        (lambda: None, lambda: os._exit(3), None, AgentError, "exited with code 3 while acting"),
        (lambda: time.sleep(60), None, 2, EnvError, "s in the env Toy-v0"),
    ],
)
def test_worker_failure_is_the_envs_only_during_a_call_to_it(
    fork_server, during_call, after_call, timeout, error_class, message
):
    def job(progress):
        with mark_env_call("the env Toy-v0, in step()"):
            during_call()
        after_call()

    job.activity = "acting"
    with pytest.raises(error_class, match=message):
        run_isolated(job, timeout=timeout, fork_server=fork_server)
