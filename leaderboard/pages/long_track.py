"""The docs' tables of the long track."""

from collections import defaultdict
from collections.abc import Collection
from statistics import fmean

from corl_bench.report.styles import HEADLINE_AGENTS
from corl_bench.results.schema import Result
from corl_bench.tables.ranking import Table
from leaderboard.pages.formatting import (
    format_mean_interval,
    format_number,
    format_seed_range,
    render_table,
)
from leaderboard.pages.queries import compute_scores, get_setting, select_long_tables
from leaderboard.pages.scores import Scores, subtract_paired

_DECIMALS = 2
_PER_TASK_AGENTS = ("separate", "compact-bc")


def render_long_scores(metric: str, agents: Collection[str] | None = None, *, task_labels: bool = True) -> str:
    """Render the mean and 95% interval of `metric` per agent and setting, in descending order of normalised PER.

    Args:
        metric: "normalized_per" or "normalized_bwt".
        agents: the recorded labels of the rows to show. None shows every row.
        task_labels: selects the runs with or without task labels.
    """
    tables = select_long_tables(task_labels=task_labels)
    if not tables:
        return "No results are shipped."
    results_by_label: dict[str, list[Result]] = defaultdict(list)
    for row in (row for table in tables for row in table.rows if agents is None or row.recorded_label in agents):
        results_by_label[f"`{row.recorded_label}`{row.agent.removeprefix(row.recorded_label)}"] += row.results
    settings = [get_setting(table.rows[0].results[0]) for table in tables]

    def format_cells(scores: Scores) -> list[str]:
        cells = [format_mean_interval(scores, setting, _DECIMALS) for setting in settings]
        return [*cells, format_seed_range([scores], list({key.setting for key in scores}))]

    ordered_items = sorted(results_by_label.items(), key=lambda item: -fmean(run.normalized_per for run in item[1]))
    rows = [[label, *format_cells(compute_scores(results, metric))] for label, results in ordered_items]
    if metric == "normalized_per":
        scores = [table.reference_scores["do-nothing"][metric] for table in tables]
        rows.append(["(doing nothing)", *(format_number(score, _DECIMALS) for score in scores), ""])
    return render_table(["Agent", *map(_format_heading, tables), "Seeds"], rows)


def render_headroom() -> str:
    """Render the lead of `multitask` in normalised PER, and the share of it that `anchor-shared` closes."""
    columns = []
    for table in (tables := select_long_tables()):
        setting = get_setting(table.rows[0].results[0])
        scores = {row.agent: compute_scores(row.results, "normalized_per") for row in table.rows}
        multitask, do_nothing = scores["multitask"], table.reference_scores["do-nothing"]["normalized_per"]
        per_task_agents = (scores[label] for label in scores if label.startswith(_PER_TASK_AGENTS))
        best_per_task = max(per_task_agents, key=lambda agent_scores: fmean(agent_scores.values()))
        baselines = best_per_task, scores["finetune"], dict.fromkeys(multitask, do_nothing)
        leads = [subtract_paired(multitask, baseline) for baseline in baselines]
        anchor_lead = subtract_paired(scores["anchor-shared"], best_per_task)
        closed_share = fmean(anchor_lead.values()) / fmean(leads[0][key] for key in anchor_lead)
        columns.append([*(format_mean_interval(lead, setting, _DECIMALS) for lead in leads), f"{closed_share:.0%}"])
    labels = [f"Lead over {name}" for name in ("the best network per task", "`finetune`", "doing nothing")]
    rows = zip([*labels, "Share of the first lead that `anchor-shared` closes"], *columns, strict=True)
    return render_table(["`multitask`", *map(_format_heading, tables)], rows)


def _format_heading(table: Table) -> str:
    setting = get_setting(table.rows[0].results[0])
    return f"`{setting.sequence}` {setting.quality}"


TABLES = {
    "long_headroom": render_headroom,
    "long_leaderboard": lambda: render_long_scores("normalized_per", (*HEADLINE_AGENTS["long"], "separate")),
    "long_per": lambda: render_long_scores("normalized_per"),
    "long_bwt": lambda: render_long_scores("normalized_bwt"),
    "long_without_labels": lambda: render_long_scores("normalized_per", task_labels=False),
}
