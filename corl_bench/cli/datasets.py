"""`corl-bench datasets`."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from corl_bench.data import archive, store
from corl_bench.errors import DatasetError, UsageError, unknown_name
from corl_bench.sequences.catalog import QUALITY_NAMES, SEQUENCE_DEFINITIONS, parse_quality
from corl_bench.sequences.factory import is_custom_sequence, make_sequence
from corl_bench.sequences.preparation import prepare_datasets
from corl_bench.sequences.spec import TaskSpec
from corl_bench.utils.formatting import format_bytes

datasets_app = typer.Typer(
    help="List, build, verify, export and import datasets.", no_args_is_help=True, rich_markup_mode=None
)

Names = Annotated[
    list[str] | None, typer.Argument(help="Sequences, sequence files, tasks or dataset ids. Default: all.")
]
Quality = Annotated[str | None, typer.Option(help="Dataset quality: M, M-R or E. Default: all.")]

_MAX_LISTED_IDS = 10


def _list_standard_tasks() -> list[tuple[str, TaskSpec]]:
    """Return each task of the catalog at each quality, with the name of its sequence."""
    return [
        (name, task)
        for name, definition in SEQUENCE_DEFINITIONS.items()
        for quality in definition.qualities
        for task in make_sequence(name, quality)
    ]


def _select_tasks(names: list[str] | None, quality: str | None) -> list[TaskSpec]:
    """Return one task per dataset that `names` and `quality` match. A custom sequence's quality defaults to M."""
    custom_names = [name for name in names or () if is_custom_sequence(name)]
    requested_names = {name.strip().lower() for name in names or SEQUENCE_DEFINITIONS if name not in custom_names}
    quality = quality and parse_quality(quality, list(QUALITY_NAMES))
    catalog = [({name, task.name, task.dataset_id}, task) for name, task in _list_standard_tasks()]
    known_names = {label for labels, _ in catalog for label in labels}
    for name in sorted(requested_names - known_names):
        raise unknown_name("sequence or task", name, sorted(label for label in known_names if "/" not in label))
    tasks = [task for labels, task in catalog if requested_names & labels and quality in (None, task.quality)]
    tasks += [task for name in custom_names for task in make_sequence(name, quality or "M")]
    if not tasks:
        raise UsageError(f"None of the selected datasets has quality {quality}.")
    return list({task.dataset_id: task for task in tasks}.values())


def _select_built_tasks(tasks: list[TaskSpec]) -> list[TaskSpec]:
    built_tasks = [task for task in tasks if store.is_built(task.dataset_id)]
    if not built_tasks:
        raise DatasetError(
            f"None of the selected datasets is built in {store.get_root_directory()}. "
            "`corl-bench datasets build` takes the same names."
        )
    return built_tasks


def _format_disk_usage(tasks: list[TaskSpec]) -> str:
    paths = [path for task in tasks for path in store.get_dataset_directory(task.dataset_id).rglob("*")]
    size = sum(path.stat().st_size for path in paths if path.is_file())
    return format_bytes(size) if size else "not built"


def _make_sequence_rows(tasks: list[TaskSpec]) -> list[list[object]]:
    selected_ids, groups = {task.dataset_id for task in tasks}, defaultdict(list)
    for name, task in _list_standard_tasks():
        if task.dataset_id in selected_ids:
            groups[name, task.quality].append(task)
    return [
        [*key, f"{sum(store.is_built(task.dataset_id) for task in group)} of {len(group)}", _format_disk_usage(group)]
        for key, group in groups.items()
    ]


def _make_dataset_rows(tasks: list[TaskSpec]) -> list[list[object]]:
    standard_ids = {task.dataset_id for _, task in _list_standard_tasks()}
    rows: list[list[object]] = []
    for task in tasks:
        # The reference returns of an unbuilt custom task would have to be measured, or its policies trained.
        has_references = task.dataset_id in standard_ids or store.is_built(task.dataset_id)
        references = vars(task.references).values() if has_references else [None] * 4
        rows.append([task.dataset_id, *references, _format_disk_usage([task])])
    return rows


@datasets_app.command("list")
def list_datasets(names: Names = None, quality: Quality = None) -> None:
    """Show the reference returns and sizes of the named datasets, or without names, what each sequence has built."""
    from tabulate import tabulate

    tasks = _select_tasks(names, quality)
    if names:
        headers = ["Dataset", "Random", "Do nothing", "Behaviour", "Expert", "On disk"]
        print(tabulate(_make_dataset_rows(tasks), headers, floatfmt=".1f", missingval="-"))
    else:
        print(tabulate(_make_sequence_rows(tasks), ["Sequence", "Quality", "Built", "On disk"]))
        print("\n`corl-bench datasets list SEQUENCE` shows its datasets and their reference returns.")
    print(f"\nDatasets are stored in {store.get_root_directory()}.")


@datasets_app.command("build")
def build_datasets(
    names: Names = None,
    quality: Quality = None,
    force: Annotated[bool, typer.Option("--force", help="Rebuild datasets that already exist.")] = False,
) -> None:
    """Build datasets on all cores, training behaviour policies for the tasks of a sequence file that need them."""
    tasks = _select_tasks(names, quality)
    for task, checksum in zip(tasks, prepare_datasets(tasks, rebuild=force), strict=True):
        print(task.dataset_id, checksum)


@datasets_app.command("verify")
def verify_datasets(names: Names = None, quality: Quality = None) -> None:
    """Check built datasets: their checksums, the data that Minari loads, and that episodes replay exactly."""
    tasks, failure_count = _select_built_tasks(_select_tasks(names, quality)), 0
    for task in tasks:
        try:
            checksum = task.prepare()
            task.source.verify_dataset(task, store.get_dataset_directory(task.dataset_id))
            print(f"{task.dataset_id} ok {checksum}")
        except DatasetError as error:
            failure_count += 1
            print(error, file=sys.stderr)
    if failure_count:
        raise DatasetError(f"{failure_count} of {len(tasks)} datasets failed verification.")


@datasets_app.command("export")
def export_datasets(
    to: Annotated[Path, typer.Option(help="The zip file to write.")], names: Names = None, quality: Quality = None
) -> None:
    """Write built datasets to a zip file, byte for byte, for another machine."""
    tasks = _select_tasks(names, quality)
    exported_tasks = [task for task in _select_built_tasks(tasks) if task.source.is_exportable]
    _report_omitted("not built", [task for task in tasks if not store.is_built(task.dataset_id)])
    _report_omitted("external; copy the Minari directory", [task for task in tasks if not task.source.is_exportable])
    if not exported_tasks:
        raise DatasetError("None of the selected datasets can be exported.")
    archive.export_datasets({task.dataset_id: task.env_definition for task in exported_tasks}, to.expanduser())
    print(*(task.dataset_id for task in exported_tasks), f"Wrote {to}.", sep="\n")


def _report_omitted(reason: str, tasks: list[TaskSpec]) -> None:
    lines = [task.dataset_id for task in tasks[:_MAX_LISTED_IDS]]
    if len(tasks) > len(lines):
        lines.append(f"and {len(tasks) - len(lines)} more, which `corl-bench datasets list` shows")
    if lines:
        print(f"Not exported ({reason}):", *lines, sep="\n  ", file=sys.stderr)


@datasets_app.command("import")
def import_datasets(
    file: Path, force: Annotated[bool, typer.Option("--force", help="Replace datasets that differ.")] = False
) -> None:
    """Import the datasets in a zip file that `export` wrote, or in the directory that it was extracted to."""
    for dataset_id, checksum in archive.import_datasets(file.expanduser(), replace=force):
        print(dataset_id, checksum)
