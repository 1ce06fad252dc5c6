"""Exports and imports built datasets, byte for byte, as zip files.

Only the files that a dataset's manifest lists are copied, so those that file managers add are ignored.
"""

import io
import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from compression import zstd
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from corl_bench.data import store
from corl_bench.errors import DatasetError
from corl_bench.utils.files import open_atomically

# The top directory may be nested in others, or have a suffix, as in "corl_bench 2" after a second extraction.
_MANIFEST_PATTERN = re.compile(rf"((?:.*/)?corl_bench[^/]*/([\w-]+/[\w-]+-v\d+)/){re.escape(store.MANIFEST_FILE)}")
_DECODING_ERRORS = (EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)


class _Member(NamedTuple):
    """A file in a zip file, or in the directory that it was extracted to."""

    size: int
    open: Callable[[], IO[bytes]]


def export_datasets(envs_by_dataset_id: Mapping[str, store.EnvDefinition], path: Path) -> None:
    """Verify built datasets and write them to a zip file.

    Args:
        envs_by_dataset_id: The id of each dataset to export -> the env that its manifest must name.
        path: The zip file to write.

    Raises:
        DatasetError: A dataset fails verification, or `path` cannot be written.
    """
    if path.is_dir():
        raise DatasetError(f"Cannot write {path}: it is a directory. Name a file, such as {path / 'datasets.zip'}.")
    try:
        with (
            open_atomically(path) as zip_file,
            zipfile.ZipFile(zip_file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive,
        ):
            for dataset_id, env in envs_by_dataset_id.items():
                store.verify_dataset(dataset_id, env)
                directory = store.get_dataset_directory(dataset_id)
                manifest = store.read_manifest(directory, partial(store.make_corruption_error, dataset_id))
                for name in sorted([*manifest.checksums, store.MANIFEST_FILE]):
                    archive.write(directory / name, f"{dataset_id}/{name}")
    except OSError as error:
        raise DatasetError(f"Cannot write {path}: {error.strerror}.") from None


def import_datasets(path: Path, *, replace: bool = False) -> Iterator[tuple[str, str]]:
    """Verify and install the datasets of an export, one per iteration.

    Args:
        path: A file that `export_datasets` wrote, the directory that it was extracted to, or a zip file of that.
        replace: Whether to replace an existing dataset whose contents differ.

    Yields:
        The id and the hash of each installed dataset.

    Raises:
        DatasetError: The file is invalid, the disk is full, or a dataset differs and `replace` is false.
    """
    with _wrap_read_errors(path), ExitStack() as stack:
        members = _list_directory(path) if path.is_dir() else _list_zip_file(stack.enter_context(zipfile.ZipFile(path)))
        for dataset_id, prefix in _find_datasets(members, path):
            dataset_members = {name.removeprefix(prefix): members[name] for name in members if name.startswith(prefix)}
            yield dataset_id, _import_dataset(dataset_id, dataset_members, replace)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, *_DECODING_ERRORS) as error:
        raise DatasetError(f"{path} is not a readable export: {error}.") from None


def _list_directory(directory: Path) -> dict[str, _Member]:
    paths = [path for path in sorted(directory.resolve().rglob("*")) if path.is_file()]
    return {path.as_posix(): _Member(path.stat().st_size, partial(io.FileIO, path)) for path in paths}


def _list_zip_file(archive: zipfile.ZipFile) -> dict[str, _Member]:
    return {
        entry.filename.replace("\\", "/"): _Member(entry.file_size, partial(archive.open, entry.filename))
        for entry in archive.infolist()
    }


def _find_datasets(members: Mapping[str, _Member], path: Path) -> list[tuple[str, str]]:
    """Return the id of each dataset, and the prefix of its members' names."""
    matches = [match for name in members if (match := _MANIFEST_PATTERN.fullmatch(name))]
    prefixes = {match[1] for match in matches}
    for name in members:
        if name.endswith(f"/{store.ARRAYS_FILE}") and name.removesuffix(store.ARRAYS_FILE) not in prefixes:
            raise DatasetError(
                f"{path} contains {name!r}, which is not in a directory corl_bench/TASK/QUALITY-vN with a manifest."
            )
    if not matches:
        raise DatasetError(f"{path} contains no dataset that `corl-bench datasets export` wrote.")
    return [(f"corl_bench/{match[2]}", match[1]) for match in matches]


def _import_dataset(dataset_id: str, members: Mapping[str, _Member], replace: bool) -> str:
    dataset_directory, hashes = store.get_dataset_directory(dataset_id), []

    def make_export_error(cause: str) -> DatasetError:
        return DatasetError(f"The exported {dataset_id} is damaged: {cause}. Export or copy it again.")

    def make_local_error(cause: str) -> DatasetError:
        return DatasetError(f"Your {dataset_id} is damaged: {cause}. --force replaces it.")

    def verify_and_hash(directory: Path, make_error: store.ErrorFactory) -> str:
        return store.hash_dataset(directory, store.verify_files(directory, make_error)[1])

    def extract_member(name: str, directory: Path) -> None:
        if name not in members:
            raise make_export_error(f"{name} is missing")
        if members[name].size > shutil.disk_usage(directory).free:
            raise DatasetError(f"There is not enough free disk space in {store.get_root_directory()} for {dataset_id}.")
        with members[name].open() as source, (directory / name).open("wb") as target:
            shutil.copyfileobj(source, target)

    def extract_dataset(staging_directory: Path) -> None:
        (staging_directory / "data").mkdir()
        extract_member(store.MANIFEST_FILE, staging_directory)
        for name in store.read_manifest(staging_directory, make_export_error).checksums:
            extract_member(name, staging_directory)
        hashes.append(verify_and_hash(staging_directory, make_export_error))
        if (
            dataset_directory.exists()
            and not replace
            and verify_and_hash(dataset_directory, make_local_error) != hashes[0]
        ):
            raise DatasetError(f"{dataset_id} already exists with other contents. --force replaces it.")

    store.write_directory_atomically(dataset_id, extract_dataset, replace=True)
    return hashes[0]
