import json
import os
import shutil
import zipfile
from dataclasses import replace

import minari
import pytest

from corl_bench import DatasetError
from corl_bench.data import archive, store


@pytest.fixture
def export(sequence, tmp_path, monkeypatch):
    """Exports two datasets to data.zip and selects an empty root. Returns their tasks, and their hashes by id."""
    tasks = [replace(task, dataset_id=task.dataset_id.replace("small/", "corl_bench/")) for task in sequence.tasks[:2]]
    shutil.copytree(store.get_root_directory() / "small", tmp_path / "source" / "corl_bench")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "source"))
    directory = store.get_dataset_directory(tasks[0].dataset_id)
    (directory / ".DS_Store").touch()
    os.utime(directory / store.ARRAYS_FILE, (0, 0))  # The zip format has no dates before 1980.
    hashes = {task.dataset_id: task.prepare(progress=False) for task in tasks}
    archive.export_datasets({task.dataset_id: task.env_definition for task in tasks}, tmp_path / "data.zip")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "destination"))
    return tasks, hashes


def rewrite_archive(path, rename, extra_members=()):
    with zipfile.ZipFile(path) as source:
        contents = {rename(name): source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w") as target:
        for name, content in (contents | dict(extra_members)).items():
            target.writestr(name, content)


def test_import_of_exported_datasets_restores_their_hashes(export, tmp_path):
    tasks, hashes = export
    shutil.copytree(tmp_path / "source" / tasks[0].dataset_id, store.get_dataset_directory(tasks[1].dataset_id))
    with pytest.raises(DatasetError, match="other contents"):
        list(archive.import_datasets(tmp_path / "data.zip"))
    assert store.get_dataset_hash(tasks[1].dataset_id, tasks[0].env_definition) == hashes[tasks[0].dataset_id]
    assert dict(archive.import_datasets(tmp_path / "data.zip", replace=True)) == hashes
    assert minari.load_dataset(tasks[1].dataset_id).total_steps == len(tasks[1].load_dataset()) == 1000
    with zipfile.ZipFile(tmp_path / "data.zip") as zip_file:
        assert not [name for name in zip_file.namelist() if "DS_Store" in name]


@pytest.mark.parametrize(
    "rename",
    [lambda name: f"./My data/{name}", lambda name: name.replace("/", "\\"), lambda name: name.replace("/", " 2/", 1)],
)
def test_import_of_repacked_archive_ignores_other_files(export, tmp_path, rename):
    dataset_id = export[0][0].dataset_id
    names = ["corl_bench/", f"{dataset_id}/Thumbs.db", f"__MACOSX/{dataset_id}/._{store.ARRAYS_FILE}"]
    rewrite_archive(tmp_path / "data.zip", rename, dict.fromkeys(map(rename, names), b""))
    assert dict(archive.import_datasets(tmp_path / "data.zip")) == export[1]
    assert not list(store.get_root_directory().rglob("Thumbs.db"))


def test_import_of_extracted_directory_restores_the_hashes(export, tmp_path):
    shutil.unpack_archive(tmp_path / "data.zip", tmp_path / "extracted")
    assert dict(archive.import_datasets(tmp_path / "extracted" / "corl_bench")) == export[1]


@pytest.mark.parametrize("name", ["manifest.json", "main_data.hdf5"])
def test_import_with_missing_file_raises_and_names_it(export, tmp_path, name):
    rewrite_archive(tmp_path / "data.zip", lambda member: member.replace(name, "other"))
    with pytest.raises(DatasetError, match=name.removesuffix(".json")):
        list(archive.import_datasets(tmp_path / "data.zip"))
    assert not store.is_built(export[0][0].dataset_id)


def test_import_with_manifest_that_names_a_parent_directory_raises(export, tmp_path):
    dataset_id = export[0][0].dataset_id
    manifest = {"format_version": 1, "env": [], "sha256": {"../escape": "", store.ARRAYS_FILE: ""}}
    members = {f"{dataset_id}/manifest.json": json.dumps(manifest), f"{dataset_id}/../escape": ""}
    rewrite_archive(tmp_path / "data.zip", str, members)
    with pytest.raises(DatasetError, match="not a valid manifest"):
        list(archive.import_datasets(tmp_path / "data.zip"))
    assert not list(tmp_path.rglob("escape"))


@pytest.mark.parametrize(
    "member", ["../escape", "corl_bench/a/b-v0/../../../../escape", "corl_bench/a/b-v0/manifest.json"]
)
def test_import_of_invalid_archive_raises_and_writes_no_dataset(tmp_path, monkeypatch, member):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as zip_file:
        zip_file.writestr(member, "text")
    with pytest.raises(DatasetError):
        list(archive.import_datasets(tmp_path / "data.zip"))
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"data.zip", ".b-v0.lock"}
