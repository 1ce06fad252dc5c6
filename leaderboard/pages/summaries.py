"""The tables of the README, the agents' pages and docs/performance.md."""

from collections.abc import Sequence
from itertools import product
from statistics import fmean

from corl_bench.results.schema import Result
from leaderboard.pages.formatting import (
    format_mean,
    format_mean_cells,
    format_mean_interval,
    format_number,
    format_seed_range,
    format_setting,
    render_table,
)
from leaderboard.pages.queries import (
    Metric,
    compute_scores,
    get_setting,
    load_shipped_results,
    query_scores,
    select_results,
    specify_agent,
)
from leaderboard.pages.scores import (
    MIXED_SETTINGS,
    MUJOCO_SEQUENCES,
    MUJOCO_SETTINGS,
    Scores,
    select_settings,
    subtract_paired,
)
from leaderboard.pages.verdicts import Estimate

SEARCH_DIRECTORY = "studies/search"
SEARCHED_OPTIONS = {"ewc": "strength", "packnet": "prune_share", "si": "strength"}
NORMALIZED_METRICS = ("normalized_per", "normalized_bwt")


def _compute_behaviour_return(result: Result) -> float:
    return fmean(task.references.behaviour for task in result.sequence.tasks)


def render_small_leaderboard() -> str:
    """Render the README's table of PER on M-R data, with 95% intervals. An agent without results has no row."""
    agents = [specify_agent(name) for name in ("anchor", "compact-bc", "multitask")]
    for name in ("separate", "oer", "er", "finetune"):
        agents += [specify_agent(name), specify_agent(name, stable=True)]
    rows = []
    for agent in agents:
        scores = select_settings(query_scores(agent, "per"), MIXED_SETTINGS)
        if settings := list({key.setting for key in scores}):
            cells = [format_mean_interval(scores, setting) for setting in MIXED_SETTINGS]
            rows.append([f"`{agent.label}`", *cells, format_seed_range([scores], settings)])
    behaviour_returns = query_scores("anchor", _compute_behaviour_return)
    cells = [format_mean(behaviour_returns, setting) for setting in MIXED_SETTINGS]
    rows.append(["(the data's medium policy)", *cells, ""])
    return render_table(["Agent", *(f"`{sequence}`" for sequence in MUJOCO_SEQUENCES), "Seeds"], rows)


def render_anchor_results() -> str:
    """Render the normalised PER and BWT of `anchor` and its baselines."""
    samples = {f"`{name}`, PER": query_scores(name) for name in ("anchor", "oer", "separate", "multitask")}
    samples |= {f"`{name}`, BWT": query_scores(name, "normalized_bwt") for name in ("anchor", "oer")}
    rows = [[label, *format_mean_cells(scores, MUJOCO_SETTINGS, 3)] for label, scores in samples.items()]
    return render_table(["", *map(format_setting, MUJOCO_SETTINGS), "Seeds"], rows)


def render_anchor_ablation() -> str:
    """Render the normalised PER and BWT of each variant of `anchor`, and its paired difference from the default."""
    default = specify_agent("anchor")
    variants = [
        specify_agent("anchor", noise=0),
        *(specify_agent("anchor", states=state_count) for state_count in (20, 100)),
        *(specify_agent(name, stable=True) for name in ("oer", "separate")),
    ]
    rows = []
    for agent in [default, *variants]:
        per, bwt = (select_settings(query_scores(agent, metric), MIXED_SETTINGS) for metric in NORMALIZED_METRICS)
        cells = [f"{format_mean(per, setting, 3)} ({format_mean(bwt, setting, 3)})" for setting in MIXED_SETTINGS]
        estimate = Estimate.from_differences(subtract_paired(per, query_scores(default)))
        difference = "" if agent is default else str(estimate)
        rows.append([f"`{agent.label}`", *cells, format_seed_range([per], MIXED_SETTINGS), difference])
    return render_table(["PER (BWT)", *map(format_setting, MIXED_SETTINGS), "Seeds", "PER minus `anchor`'s"], rows)


def render_coefficient_search() -> str:
    """Render the normalised PER for each value that was tried for `SEARCHED_OPTIONS`."""
    results = load_shipped_results(SEARCH_DIRECTORY)
    settings = sorted(set(map(get_setting, results)))
    rows = []
    for name, option in SEARCHED_OPTIONS.items():
        for value in sorted({result.agent.options[option] for result in results if option in result.agent.options}):
            if scores := query_scores(specify_agent(name, **{option: value}), directory=SEARCH_DIRECTORY):
                cells = [format_mean(scores, setting, 3) for setting in settings]
                rows.append([f"`{name}`", f"`{option}` = {value:,g}", *cells, format_number(fmean(scores.values()), 3)])
    headers = ["Agent", "Coefficient", *(f"`{setting.sequence}`" for setting in settings), "Mean"]
    return render_table(headers, rows, text_column_count=2)


def compare_precisions(results: Sequence[Result], metric: Metric) -> Scores:
    """Return `metric` in bfloat16 minus `metric` in float32, for the `results` that record one of these precisions."""
    bfloat16_scores, float32_scores = (
        compute_scores((result for result in results if result.provenance.precision == precision), metric)
        for precision in ("bfloat16", "float32")
    )
    return subtract_paired(bfloat16_scores, float32_scores)


def render_precision() -> str:
    """Render the effect of bfloat16 per agent and quality. The qualities have different numbers of paired seeds."""
    rows = []
    for name, quality in product(("anchor", "oer", "separate"), ("M-R", "M")):
        # On a processor without bfloat16, the default options also run in float32.
        agents = [specify_agent(name, bfloat16=is_enabled) for is_enabled in (True, False)]
        results = [
            result
            for agent, directory in product(agents, ("results", "studies/float32"))
            for result in select_results(agent, directory=directory)
            if result.sequence.quality == quality
        ]
        per, bwt = (Estimate.from_differences(compare_precisions(results, metric)) for metric in NORMALIZED_METRICS)
        if per.seed_means:
            rows.append([f"`{name}` on {quality}", per.format_mean(), bwt.format_mean(), per.format_sample_size()])
    return render_table(["bfloat16 minus float32", "Normalised PER", "Normalised BWT", "Sample"], rows)


TABLES = {
    "small_leaderboard": render_small_leaderboard,
    "anchor_results": render_anchor_results,
    "anchor_ablation": render_anchor_ablation,
    "coefficient_search": render_coefficient_search,
    "precision": render_precision,
}
