"""The tables of docs/reproduction.md that vary OER's buffer size, replay weight and distance."""

from leaderboard.pages.formatting import (
    format_mean_cells,
    format_mean_with_paper,
    format_seed_range,
    format_setting,
    render_table,
)
from leaderboard.pages.queries import query_scores, specify_agent
from leaderboard.pages.scores import MIXED_SETTINGS, Setting

WALKER_MEDIUM = Setting("walker-par", "M")
REPLAY_WEIGHTS = (0.3, 1.0, 3.0)

# PER on Walker-Par M in Tables 3 and 4 of Gai, Wang and He (2023).
PAPER_PER_AT_10K = {
    "oer": 1578.30,
    "random+dbc": 1565.50,
    "reward+dbc": 1528.63,
    "mbes+bc": 588.26,
    "er": 115.14,
    "reward+bc": 124.54,
}
PAPER_PER_BY_WEIGHT = {
    "oer": (1049.55, 1192.59, 1051.63),
    "random+dbc": (1052.13, 1102.89, 1157.30),
    "surprise+dbc": (1003.92, 1020.57, 944.71),
}


def render_large_buffers() -> str:
    """Render PER on Walker M with 10,000 rows per task, beside the paper's Table 3."""
    rows = []
    for name, paper_score in PAPER_PER_AT_10K.items():
        scores = query_scores(name, "per", budget="10k")
        cell = format_mean_with_paper(scores, WALKER_MEDIUM, paper_score)
        rows.append([f"`{name}`", cell, format_seed_range([scores], [WALKER_MEDIUM])])
    return render_table(["Agent", "PER with 10,000 rows", "Seeds"], rows)


def render_replay_weights() -> str:
    """Render PER on Walker M for each of `REPLAY_WEIGHTS`, beside the paper's Table 4."""
    rows = []
    for name, paper_scores in PAPER_PER_BY_WEIGHT.items():
        samples = [query_scores(specify_agent(name, replay_weight=weight), "per") for weight in REPLAY_WEIGHTS]
        cells = [
            format_mean_with_paper(scores, WALKER_MEDIUM, paper_score)
            for scores, paper_score in zip(samples, paper_scores, strict=True)
        ]
        rows.append([f"`{name}`", *cells, format_seed_range(samples, [WALKER_MEDIUM])])
    return render_table(["PER", *(f"λ = {weight:g}" for weight in REPLAY_WEIGHTS), "Seeds"], rows)


def render_mixed_variations() -> str:
    """Render PER on M-R data with 100 rows per task, and with the Q-feature distance."""
    variants = [(specify_agent(name), budget) for budget in ("1k", "100") for name in ("oer", "random+dbc")]
    variants.append((specify_agent("oer", distance="q-feature"), "1k"))
    rows = [
        [f"`{agent.label}`", f'`"{budget}"`', *format_mean_cells(query_scores(agent, "per", budget), MIXED_SETTINGS)]
        for agent, budget in variants
    ]
    return render_table(["PER", "Budget", *map(format_setting, MIXED_SETTINGS), "Seeds"], rows, text_column_count=2)


TABLES = {
    "large_buffers": render_large_buffers,
    "replay_weights": render_replay_weights,
    "mixed_variations": render_mixed_variations,
}
