"""How a run was computed. This is recorded, and decides neither its row nor its reuse."""

import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from corl_bench.results.schema import UNKNOWN, Provenance, RunRecord
from corl_bench.runs.fingerprint import hash_source


def get_processor_name() -> str:
    """Return the model name of this machine's processor, with its family and model numbers on x86 Linux."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text(encoding="utf-8").partition("\n\n")[0].splitlines() if cpuinfo.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if {"model name", "cpu family", "model"} <= fields.keys():  # Virtual machines often hide the exact model name.
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def update_provenance(
    record: RunRecord, computation_reports: Iterable[tuple[str, bool]], seed_batch_size: int = 1
) -> Provenance:
    """Return the provenance of `record` after one more task, given that task's (precision, compiled) reports."""
    previous, reports = record.provenance, list(computation_reports)
    return Provenance(
        processor=_merge(previous.processor, [get_processor_name()]),
        precision=_merge(previous.precision, [precision for precision, _ in reports]),
        execution=_merge(previous.execution, ["compiled" if compiled else "eager" for _, compiled in reports]),
        seed_batch_size=max(seed_batch_size, previous.seed_batch_size or 1),
        source_sha256=hash_source(record.inputs.agent),
        finished_at=datetime.now(UTC),
    )


def _merge(previous: str, values: list[str]) -> str:
    """A run that was resumed on another machine lists both."""
    return " + ".join(sorted({*previous.split(" + "), *values} - {UNKNOWN})) or UNKNOWN
