"""Lets an agent declare how it computed, for the provenance of its result."""

_reports: set[tuple[str, bool]] = set()


def report_computation(*, precision: str, compiled: bool) -> None:
    """Record, from within `learn`, how the updates were computed.

    Args:
        precision: The dtype of the matrix products, such as "float32" or "bfloat16".
        compiled: Whether the update ran as compiled code.
    """
    _reports.add((str(precision), bool(compiled)))


def pop_computation_reports() -> list[tuple[str, bool]]:
    """Return the distinct (precision, compiled) pairs reported since the previous call."""
    reports = sorted(_reports)
    _reports.clear()
    return reports
