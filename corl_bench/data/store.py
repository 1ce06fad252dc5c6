"""The datasets on this machine: built once, installed atomically, and verified on every read.

A dataset's directory holds Minari's `data/`, the same episodes as flat arrays (which load many times faster),
and a manifest with the checksum of every file.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from corl_bench.core.dataset import Dataset
from corl_bench.data.episodes import Episodes, has_frames, hash_pixel_episodes, wrap_format_errors
from corl_bench.errors import DatasetError
from corl_bench.utils.files import acquire_lock, compute_file_sha256, write_atomically

EnvDefinition = tuple[str, dict[str, Any]]
"""An env id and its keyword arguments."""
ErrorFactory = Callable[[str], DatasetError]
"""Returns the error for a corrupt dataset, given the cause."""

FORMAT_VERSION = 1
ARRAYS_FILE = "episodes.safetensors"
MANIFEST_FILE = "manifest.json"
_HASH_CACHE_DIRECTORY = ".corl_bench_hashes"
_FILE_NAME_PATTERN = re.compile(r"(data/)?\w[\w.-]*")


class Manifest(NamedTuple):
    """The contents of a dataset's manifest."""

    env: object
    checksums: dict[str, str]
    """Path relative to the dataset's directory -> SHA-256."""


def get_root_directory() -> Path:
    """Return Minari's dataset directory as an absolute path, because Minari fails to write under a relative one."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets")).absolute()


def get_policy_directory() -> Path:
    """Return the directory that holds the behaviour policies of custom tasks."""
    return get_root_directory() / ".corl_bench_policies"


def get_dataset_directory(dataset_id: str) -> Path:
    """Return the directory of the dataset `dataset_id`, whether or not it exists."""
    return get_root_directory() / dataset_id


def is_built(dataset_id: str) -> bool:
    """Return whether the dataset `dataset_id` exists on this machine."""
    return get_dataset_directory(dataset_id).exists()


def ensure_dataset(
    dataset_id: str, env: EnvDefinition, write: Callable[[Path], None], *, rebuild: bool = False
) -> None:
    """Build a dataset unless it exists.

    Args:
        dataset_id: The dataset's Minari id.
        env: The env to record in the manifest.
        write: Writes the dataset's files into an empty directory.
        rebuild: Whether to replace an existing dataset.

    Raises:
        DatasetError: The dataset cannot be written.
    """

    def write_with_manifest(directory: Path) -> None:
        write(directory)
        digests = {path.relative_to(directory).as_posix(): compute_file_sha256(path) for path in _list_files(directory)}
        manifest = {"format_version": FORMAT_VERSION, "env": env, "sha256": digests}
        (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    write_directory_atomically(dataset_id, write_with_manifest, replace=rebuild)


def write_directory_atomically(dataset_id: str, write: Callable[[Path], None], *, replace: bool) -> None:
    """Create a dataset's directory atomically, under a lock, so that only one of several concurrent callers writes.

    Args:
        dataset_id: The dataset's Minari id.
        write: Fills an empty staging directory, which is then renamed.
        replace: Whether to replace an existing directory. Otherwise `write` is not called if one exists.

    Raises:
        DatasetError: The directory cannot be written.
    """
    directory = get_dataset_directory(dataset_id)
    if directory.exists() and not replace:
        return
    # Minari's listing skips names that start with a dot.
    staging_directory = directory.with_name(f".{directory.name}.new")
    backup_directory = directory.with_name(f".{directory.name}.old")
    with wrap_write_errors(dataset_id):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with acquire_lock(directory.with_name(f".{directory.name}.lock")):
            if directory.exists() and not replace:
                return
            try:
                for stale_directory in (staging_directory, backup_directory):
                    shutil.rmtree(stale_directory, ignore_errors=True)
                staging_directory.mkdir()
                write(staging_directory)
                for path in _list_files(staging_directory):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                if directory.exists():
                    directory.rename(backup_directory)
                staging_directory.rename(directory)
                shutil.rmtree(backup_directory, ignore_errors=True)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def wrap_write_errors(dataset_id: str) -> Iterator[None]:
    """Convert an `OSError` raised while `dataset_id` is written into a `DatasetError`."""
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"Cannot write {dataset_id} in {get_root_directory()}: {error}. MINARI_DATASETS_PATH sets the directory."
        ) from error


def _list_files(directory: Path) -> list[Path]:
    """Return the files of a dataset, without the hidden ones that a file manager may have added."""
    return sorted(path for path in directory.rglob("[!.]*") if path.is_file())


def read_manifest(directory: Path, make_error: ErrorFactory) -> Manifest:
    """Return the manifest of the dataset in `directory`. The files that it names are inside that directory.

    Raises:
        DatasetError: The format is newer, or `make_error(cause)` if the manifest is missing or invalid.
    """
    try:
        table = json.loads((directory / MANIFEST_FILE).read_bytes())
        if table["format_version"] > FORMAT_VERSION:
            raise DatasetError(f"{directory} was built by a newer corl-bench. Upgrade to read it.")
        manifest = Manifest(table["env"], dict(table["sha256"]))
        if ARRAYS_FILE not in manifest.checksums or not all(map(_FILE_NAME_PATTERN.fullmatch, manifest.checksums)):
            raise ValueError("Invalid file names.")
    except OSError as error:
        raise make_error(f"{error.filename} cannot be read ({error.strerror})") from error
    except (ValueError, LookupError, TypeError) as error:
        raise make_error(f"{MANIFEST_FILE} is not a valid manifest") from error
    return manifest


def verify_files(directory: Path, make_error: ErrorFactory) -> tuple[object, str]:
    """Verify every checksum in the manifest of the dataset in `directory`.

    Returns:
        The manifest's env definition, and the checksum of the arrays file.

    Raises:
        DatasetError: The format is newer, or `make_error(cause)` for a missing or corrupt file.
    """
    manifest = read_manifest(directory, make_error)
    try:
        for name, checksum in manifest.checksums.items():
            if compute_file_sha256(directory / name) != checksum:
                raise make_error(f"{name} does not match its checksum")
    except OSError as error:
        raise make_error(f"{error.filename} cannot be read ({error.strerror})") from error
    return manifest.env, manifest.checksums[ARRAYS_FILE]


def hash_dataset(directory: Path, arrays_checksum: str) -> str:
    """Return the hash of the dataset in `directory`, which results record.

    For vector observations it is the checksum of the arrays file. For pixels it does not depend on the compressor,
    and takes seconds to compute, so it is cached under that checksum if the dataset root is writable.

    Args:
        directory: A dataset directory that `verify_files` has accepted.
        arrays_checksum: The checksum that `verify_files` returned.

    Raises:
        DatasetError: The arrays file does not contain episodes.
    """
    if not has_frames(directory / ARRAYS_FILE):
        return arrays_checksum
    cache_path = get_root_directory() / _HASH_CACHE_DIRECTORY / arrays_checksum
    with suppress(OSError):
        if match := re.fullmatch(rb"[0-9a-f]{64}", cache_path.read_bytes()):
            return match[0].decode()
    dataset_hash = hash_pixel_episodes(directory / ARRAYS_FILE)
    with suppress(OSError):
        write_atomically(cache_path, dataset_hash.encode())
    return dataset_hash


def verify_dataset(dataset_id: str, env: EnvDefinition) -> str:
    """Verify the files of the dataset `dataset_id`, and return the checksum of its arrays file.

    Raises:
        DatasetError: The dataset is missing or corrupt, or was collected in an env other than `env`.
    """
    make_error = partial(make_corruption_error, dataset_id)
    stored_env, arrays_checksum = verify_files(get_dataset_directory(dataset_id), make_error)
    if json.dumps(stored_env, sort_keys=True) != json.dumps(env, sort_keys=True):
        raise make_error(f"it was collected in another env, {stored_env}")
    return arrays_checksum


def get_dataset_hash(dataset_id: str, env: EnvDefinition) -> str:
    """Verify the dataset `dataset_id` as `verify_dataset` does, and return its hash."""
    return hash_dataset(get_dataset_directory(dataset_id), verify_dataset(dataset_id, env))


def make_corruption_error(dataset_id: str, cause: str) -> DatasetError:
    """Return the error for a corrupt dataset, which states `cause` and the command that rebuilds `dataset_id`."""
    return DatasetError(
        f"The dataset {dataset_id} in {get_root_directory()} is damaged: {cause}. "
        f"Rebuild it with: corl-bench datasets build --force {dataset_id}\n"
        "For a custom task, pass its sequence instead of the dataset id."
    )


def load_dataset(dataset_id: str, env: EnvDefinition) -> Dataset:
    """Verify the dataset `dataset_id` as `verify_dataset` does, and return its transitions."""
    verify_dataset(dataset_id, env)
    with wrap_format_errors(path := get_dataset_directory(dataset_id) / ARRAYS_FILE):
        return Episodes.load(path).to_dataset()
