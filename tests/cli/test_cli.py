import json

import pytest

from corl_bench import make_sequence
from corl_bench.data import store


@pytest.mark.slow
def test_run_command_stores_a_result_that_leaderboard_lists_and_a_second_run_reuses(cli, small_data):
    command = ["run", "--agent", "oer", "--sequence", "cheetah-vel", "--quality", "mr", "-o", "buffer-rows=7"]
    exit_code, table, progress = cli(*command)
    assert exit_code == 0
    assert "oer[buffer_rows=7]" in table
    assert "task 2/2" in progress
    (row,) = json.loads(cli("leaderboard", "runs", "--format", "json")[1])
    assert (row["sequence"], row["quality"], row["budget"], row["steps"], row["seeds"]) == (
        "cheetah-vel",
        "M-R",
        "1k",
        10,
        1,
    )
    policy, normalizers, buffer = 21 * 128 + 129 * 128 + 2 * 129 * 6, 2 * 2 * 20, 2 * 7 * 26
    assert row["memory_bytes"] == 4 * (policy + normalizers + buffer)
    _, second_table, messages = cli(*command)
    assert (second_table, messages.partition(" in ")[0]) == (table, "Reusing the finished run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--agent finetun", "Did you mean 'finetune'"),
        ("--agent oer -o replay_wieght=2", "Did you mean 'replay_weight'"),
        ("--agent oer -o replay_weight=high", "replay_weight: Input should be a valid number"),
        ("--agent oer -o replay_weight", "NAME=VALUE"),
        ("--agent missing.py:Agent", "no file"),
        ("--agent missing:Agent", "no module"),
        ("--agent support:Linaer", "Did you mean 'Linear'"),
        ("--agent oer --order 1-2", "comma-separated"),
        ("--agent oer --seeds 4-0", "as in 0-4"),
        ("--agent oer --seeds 0-99999999999", "up to 100,000"),
        ("--agent oer --seeds 0-2,2", "distinct"),
        ("--agent oer --seed 0 --seeds 0-2", "not both"),
    ],
)
def test_run_command_with_invalid_argument_exits_2_without_traceback(cli, arguments, message):
    exit_code, output, errors = cli("run", "--sequence", "ant-dir", *arguments.split())
    assert (exit_code, output) == (2, "")
    assert message in errors
    assert "Traceback" not in errors


def test_list_command_prints_sequences_and_agents(cli):
    output = cli("list")[1]
    assert all(name in output for name in ("ant-dir", "walker-par", "cheetah-vel", "oer", "finetune", "separate"))


@pytest.mark.slow
def test_datasets_verify_with_corrupt_file_suggests_a_command_that_repairs_it(cli, small_data, own_datasets):
    task, selection = make_sequence("cheetah-vel", "E")[1], ["cheetah-vel-1", "--quality", "expert"]
    assert cli("datasets", "build", "--force", *selection)[0] == 0
    assert "not built" not in cli("datasets", "list", *selection)[1]
    assert f"{task.dataset_id} ok" in cli("datasets", "verify", *selection)[1]
    (store.get_dataset_directory(task.dataset_id) / store.ARRAYS_FILE).write_bytes(b"")
    exit_code, _, errors = cli("datasets", "verify", *selection)
    assert exit_code == 1
    assert cli(*errors.splitlines()[0].split("corl-bench ")[-1].split())[0] == 0  # Runs the suggested command.
    assert cli("datasets", "verify", *selection)[0] == 0
