import numpy as np
import pytest
from support import Linear

from corl_bench import DatasetError, UsageError, custom_sequence, make_sequence, run


def test_sequence_file_reuses_standard_tasks_and_names_new_ones_by_kwargs(tmp_path):
    task = '[[tasks]]\nenv = "corl_bench/CheetahVel-v0"\nkwargs = {{ velocity = {} }}\n'
    (tmp_path / "speeds.toml").write_text("".join(map(task.format, ["0.3", "2", "2.0", "2.5"])))
    sequence = make_sequence(tmp_path / "speeds.toml", "M-R")
    assert (sequence.name, sequence[0]) == ("speeds", make_sequence("cheetah-vel", "M-R")[3])
    assert sequence[1] == sequence[2]
    assert sequence[2].dataset_id != sequence[3].dataset_id
    with pytest.raises(DatasetError, match="datasets build"):
        run(Linear(), sequence)


def test_sequence_file_max_episode_steps_is_an_integer_that_truncates_episodes(tmp_path):
    task = '[[tasks]]\nenv = "corl_bench/CheetahVel-v0"\nkwargs = {{ velocity = 2, max_episode_steps = {} }}\n'
    (tmp_path / "short.toml").write_text(task.format("3") + task.format("3.0"))
    first_task, second_task = make_sequence(tmp_path / "short.toml")
    assert first_task.dataset_id == second_task.dataset_id
    env = second_task.make_env()
    env.reset(seed=0)
    assert [env.step(np.zeros(6))[3] for _ in range(3)] == [False, False, True]


def test_custom_task_keeps_the_dataset_id_of_release_0_1():
    (task,) = custom_sequence("mine", [{"env": "corl_bench/CheetahVel-v0", "kwargs": {"velocity": 2}}])
    assert task.dataset_id == "corl_bench/CheetahVel-17bd8ceb05/200000-medium-v0"


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("mine", {"env": "corl_bench/AntDir-v0", "kwargs": {"max_episode_steps": 2.5}}, "positive integer, not 2.5"),
        ("Ant-Dir", {"env": "corl_bench/AntDir-v0"}, "standard sequence"),
        ("mine", {"env": "corl_bench/AntDir"}, "Did you mean 'corl_bench/AntDir-v0'"),
        ("mine", {"env": "corl_bench/AntDir-v0", "kwargs": {"directon": 1}}, "directon"),
        ("mine", {"enb": "corl_bench/AntDir-v0"}, r"tasks\[0\]: Unknown key 'enb'. Did you mean 'env'"),
        ("mine", {"dataset": "missing-v0"}, "Unknown dataset"),
    ],
)
def test_custom_sequence_with_invalid_name_or_task_raises_usage_error(name, task, message):
    with pytest.raises(UsageError, match=message):
        custom_sequence(name, [task])
