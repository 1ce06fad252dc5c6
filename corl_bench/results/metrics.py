"""The metrics that tables show. Every output format and legend iterates `METRICS`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

from corl_bench.results.schema import Result


class Display(Flag):
    """The output formats that have a column for a metric."""

    RECORDS = auto()
    """JSON and CSV."""
    GRID = auto()
    """Terminal, Markdown and HTML."""
    LATEX = auto()
    ALL = RECORDS | GRID | LATEX


@dataclass(frozen=True)
class Metric:
    """A number that is computed from each result, and averaged over the seeds of a row."""

    name: str
    """The JSON and CSV column."""
    heading: str
    description: str
    """The legend entry, as plain text."""
    compute: Callable[[Result], float] | None = None
    """None for a metric that is the attribute `name` of `Result`."""
    higher_is_better: bool = True
    decimals: int | None = None
    """None for a metric in the units of `Result.scores`, which takes the table's decimals."""
    has_interval: bool = True
    is_duration: bool = False
    """Whether the value is in seconds. A grid shows it as H:MM:SS, after the memory column."""
    display: Display = Display.RECORDS | Display.GRID

    def get_value(self, result: Result) -> float:
        """Return this metric's value for one run."""
        return float(self.compute(result) if self.compute else getattr(result, self.name))


METRICS = [
    Metric("per", "PER", "mean return over all tasks after the last one.", display=Display.ALL),
    Metric("bwt", "BWT", "forgetting; lower is better.", higher_is_better=False, display=Display.ALL),
    Metric("normalized_per", "Norm. PER", "PER scaled so that the random policy is 0 and the expert 1.", decimals=2),
    Metric(
        "normalized_bwt",
        "Norm. BWT",
        "BWT on the scale of Norm. PER.",
        higher_is_better=False,
        decimals=2,
        has_interval=False,
        display=Display.RECORDS,
    ),
    Metric("learned", "Learned", "mean return on each task just after learning it.", has_interval=False),
    Metric("seconds", "Time", "wall-clock time per run.", higher_is_better=False, has_interval=False, is_duration=True),
]


def select_metrics(display: Display) -> list[Metric]:
    """Return the metrics that have a column in `display`, in column order."""
    return [metric for metric in METRICS if display in metric.display]
