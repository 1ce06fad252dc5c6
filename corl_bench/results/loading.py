"""Loads results from files and directories."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from corl_bench.errors import StorageError, UsageError
from corl_bench.results.schema import Result, read_document

ResultPath = str | os.PathLike[str]
ResultSource = ResultPath | Result | Iterable[ResultPath | Result]


def load_results(source: ResultSource) -> list[Result]:
    """Load results. A corrupt or unreadable file is skipped with a warning that names it.

    Args:
        source: A result, a result file, a directory to search recursively, or an iterable of these.

    Returns:
        The results in the order of `source`, and in path order within a directory.

    Raises:
        UsageError: A path does not exist.
    """
    if isinstance(source, Result):
        return [source]
    if not isinstance(source, str | os.PathLike):
        return [result for item in source for result in load_results(item)]
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(f"There is no file or directory {path}.")
    results = []
    for file in sorted(path.rglob("*.[jJ][sS][oO][nN]")) if path.is_dir() else [path]:
        try:
            if (document := read_document(file)) is not None:
                results.append(Result.from_document(document, file))
            elif file == path or file.name == "result.json":
                raise StorageError(f"{file} is not a corl-bench result.")
        except StorageError as error:
            warnings.warn(f"{error} Skipping it.", stacklevel=2)
    return results
