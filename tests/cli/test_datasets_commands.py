import shutil

from corl_bench import make_sequence
from corl_bench.data import store
from corl_bench.sequences.catalog import SEQUENCE_DEFINITIONS


def test_datasets_list_with_unbuilt_custom_tasks_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    task = '[[tasks]]\nenv = "corl_bench/AntDir-v0"\nkwargs = { direction = 0.123 }'
    (tmp_path / "sac.toml").write_text(task)
    (tmp_path / "family.toml").write_text(f'track = "long"\n{task}')
    exit_code, output, _ = cli("datasets", "list", "sac.toml", "family.toml", "ant-dir-0", "--quality", "M")
    standard_row, *custom_rows = [line.split()[1:] for line in output.splitlines() if line.startswith("corl_bench/")]
    assert (exit_code, custom_rows) == (0, [["-", "-", "-", "-", "not", "built"]] * 2)
    assert standard_row[3] == f"{make_sequence('ant-dir')[0].references.expert:.1f}"
    assert not (tmp_path / "datasets").exists()


def test_datasets_list_and_export_with_one_built_dataset_count_the_others(cli, sequence, tmp_path, monkeypatch):
    built_task, missing_task = make_sequence("cheetah-vel", "M-R").tasks[:2]
    shutil.copytree(store.get_dataset_directory(sequence[0].dataset_id), tmp_path / "root" / built_task.dataset_id)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    rows = [line.split()[:5] for line in cli("datasets", "list")[1].splitlines() if " of " in line]
    assert len(rows) == sum(len(definition.qualities) for definition in SEQUENCE_DEFINITIONS.values())
    assert [row for row in rows if row[2] != "0"] == [["cheetah-vel", "M-R", "1", "of", "5"]]
    exit_code, output, errors = cli("datasets", "export", "cheetah-vel", "--quality", "M-R", "--to", "data.zip")
    assert (exit_code, output) == (0, f"{built_task.dataset_id}\nWrote data.zip.\n")
    assert errors.startswith(f"Not exported (not built):\n  {missing_task.dataset_id}\n")
