"""The base class of dataset sources that generate their data on this machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from corl_bench.core.dataset import Dataset
from corl_bench.data import store
from corl_bench.sequences.spec import DatasetSource, TaskSpec
from corl_bench.utils.progress import show_progress


class GeneratedDatasetSource(DatasetSource, ABC):
    """Builds each dataset into the store on first use, and reads it from there."""

    is_exportable = True

    @abstractmethod
    def write_dataset(self, task: TaskSpec, directory: Path, progress: Callable[[int, int], None], /) -> None:
        """Write the dataset of `task` into the empty `directory`, calling `progress(completed, total)`."""

    def build_dataset(self, task: TaskSpec, progress: Callable[[int, int], None], *, rebuild: bool) -> None:
        """Write the dataset of `task` into the store, unless it exists and `rebuild` is false."""

        def write(directory: Path) -> None:
            self.write_dataset(task, directory, progress)

        store.ensure_dataset(task.dataset_id, task.env_definition, write, rebuild=rebuild)

    def prepare_dataset(self, task: TaskSpec, *, rebuild: bool, progress: bool) -> str:
        self._ensure_dataset(task, rebuild=rebuild, progress=progress)
        return store.get_dataset_hash(task.dataset_id, task.env_definition)

    def load_dataset(self, task: TaskSpec) -> Dataset:
        self._ensure_dataset(task, rebuild=False, progress=True)
        return store.load_dataset(task.dataset_id, task.env_definition)

    def _ensure_dataset(self, task: TaskSpec, *, rebuild: bool, progress: bool) -> None:
        def write(directory: Path) -> None:
            with show_progress(f"Building {task.dataset_id}", enabled=progress) as bar:
                self.write_dataset(task, directory, bar.update)

        store.ensure_dataset(task.dataset_id, task.env_definition, write, rebuild=rebuild)
