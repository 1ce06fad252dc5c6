"""The tables of docs/reproduction.md that test the two papers' claims."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from corl_bench.results.schema import AgentRecord, Result
from corl_bench.utils.formatting import get_base_name
from leaderboard.pages.atari_evaluations import EPISODE_COUNT, compute_final_scores, get_evaluation_path
from leaderboard.pages.formatting import (
    format_mean_with_paper,
    format_number,
    format_seed_range,
    format_setting,
    render_table,
)
from leaderboard.pages.queries import Metric, load_shipped_results, query_scores, specify_agent
from leaderboard.pages.scores import (
    MIXED_SETTINGS,
    MUJOCO_SETTINGS,
    RunKey,
    Scores,
    average_paired,
    select_settings,
    subtract_paired,
)
from leaderboard.pages.variations import PAPER_PER_BY_WEIGHT
from leaderboard.pages.verdicts import Estimate

# PER in Tables 1 and 2 of Gai, Wang and He (2023), in the order of MUJOCO_SETTINGS.
PAPER_PER = {
    "multitask": (1387.54, 1630.90, -112.49, 1357.20, 1751.68, -115.30),
    "oer": (1316.46, 1270.62, -76.61, 1215.58, 1192.59, -148.18),
    "random+dbc": (845.82, 614.71, -104.16, 1189.17, 1102.89, -150.39),
    "coverage+dbc": (677.72, 231.17, -404.33, 842.46, 361.55, -424.87),
    "match+dbc": (776.85, 120.96, -121.30, 841.88, 886.28, -196.83),
    "surprise+dbc": (903.12, 196.07, -233.05, 1049.84, 1020.57, -219.78),
    "reward+dbc": (893.63, 554.05, -242.50, 1125.44, 891.55, -222.83),
    "model+dbc": (1156.43, 194.31, -141.20, 1147.05, 872.94, -184.83),
    "mbes+bc": (407.94, 46.75, -645.79, -728.93, 85.59, -632.96),
    "mbes+gem": (748.90, 114.07, -445.39, 623.99, 138.39, -224.45),
    "mbes+agem": (722.41, 62.27, -546.15, 591.48, 149.30, -239.56),
    "ewc": (655.21, 110.53, -568.07, 646.86, 150.40, -229.59),
    "si": (747.95, 124.04, -437.49, 647.44, 126.62, -221.35),
}
NONINFERIORITY_MARGIN = 0.1
"""The largest deficit that counts as "about as good"."""


class Claim(NamedTuple):
    """The claim that the mean of `differences` is above `-margin`."""

    statement: str
    paper_evidence: str
    differences: Scores
    margin: float = 0.0


def render_claims(claims: Iterable[Claim]) -> str:
    """Render one row per claim, with the paper's evidence, the estimate and the verdict."""
    rows = []
    for claim in claims:
        estimate = Estimate.from_differences(claim.differences)
        rows.append([claim.statement, claim.paper_evidence, str(estimate), estimate.evaluate_claim(claim.margin)])
    return render_table(["Claim", "The paper", "Difference here", "Verdict"], rows, text_column_count=4)


def compare_agents(
    agent: AgentRecord | str,
    other_agent: AgentRecord | str,
    metric: Metric = "normalized_per",
    budget: str | None = None,
    directory: str = "results",
) -> Scores:
    """Return the paired differences of `agent` minus `other_agent`. The other arguments are `query_scores`'s."""
    return subtract_paired(*(query_scores(operand, metric, budget, directory) for operand in (agent, other_agent)))


def render_paper_returns() -> str:
    """Render PER for each agent and setting of the OER paper's Tables 1 and 2, beside the paper's."""
    rows = []
    for name, paper_scores in PAPER_PER.items():
        scores = query_scores(name, "per")
        cells = [
            format_mean_with_paper(scores, setting, paper_score)
            for setting, paper_score in zip(MUJOCO_SETTINGS, paper_scores, strict=True)
        ]
        rows.append([f"`{name}`", *cells, format_seed_range([scores], MUJOCO_SETTINGS)])
    return render_table(["PER (the paper's)", *map(format_setting, MUJOCO_SETTINGS), "Seeds"], rows)


def _make_baseline_claim(baseline: str) -> Claim:
    leads = [score - other_score for score, other_score in zip(PAPER_PER["oer"], PAPER_PER[baseline], strict=True)]
    lead_range = f"{format_number(min(leads))} to {format_number(max(leads))}"
    paper_evidence = f"In {sum(lead > 0 for lead in leads)} of {len(leads)}, by {lead_range}"
    return Claim(f"`oer` beats `{baseline}`", paper_evidence, compare_agents("oer", baseline))


def render_oer_against_baselines() -> str:
    """Render the claims that OER beats each other selector and mechanism."""
    return render_claims(_make_baseline_claim(name) for name in PAPER_PER if name not in ("multitask", "oer"))


def _compare_multitask_ratio_with_paper() -> Scores:
    """Return OER's PER over `multitask`'s, minus the paper's ratio. Cheetah is left out: its returns are negative."""
    paper_ratios = {
        setting: score / multitask_score
        for setting, score, multitask_score in zip(
            MUJOCO_SETTINGS, PAPER_PER["oer"], PAPER_PER["multitask"], strict=True
        )
        if setting.sequence != "cheetah-vel"
    }
    scores, multitask_scores = query_scores("oer", "per"), query_scores("multitask", "per")
    return {
        key: score / multitask_scores[key] - paper_ratios[key.setting]
        for key, score in select_settings(scores, paper_ratios).items()
        if key in multitask_scores
    }


def _compare_lead_across_qualities() -> Scores:
    """Return OER's lead over `random+dbc` on M-R minus its lead on M, keyed by the M setting."""
    leads = compare_agents("oer", "random+dbc")
    mixed_leads = {
        RunKey(key.setting._replace(quality="M"), key.seed): lead
        for key, lead in select_settings(leads, MIXED_SETTINGS).items()
    }
    return subtract_paired(mixed_leads, leads)


def _compare_replay_weights(weight: float, other_weight: float, metric: Metric = "normalized_per") -> Scores:
    """Return `metric` at `weight` minus `metric` at `other_weight`, averaged over the agents of the paper's Table 4."""
    return average_paired(
        compare_agents(
            specify_agent(name, replay_weight=weight), specify_agent(name, replay_weight=other_weight), metric
        )
        for name in PAPER_PER_BY_WEIGHT
    )


def render_oer_other_claims() -> str:
    """Render the OER paper's claims on the multi-task score, data quality, buffer size, λ and MBES's distance."""
    dbc_to_bc = {"oer": "mbes+bc", "random+dbc": "er", "reward+dbc": "reward+bc"}
    mechanism_leads = (compare_agents(name, "mbes+bc") for name in ("mbes+gem", "mbes+agem", "ewc", "si"))
    buffer_gains = (subtract_paired(query_scores(name, budget="10k"), query_scores(name)) for name in dbc_to_bc)
    dbc_leads = (compare_agents(dbc, bc, budget="10k") for dbc, bc in dbc_to_bc.items())
    return render_claims([
        Claim("`oer` keeps as much of `multitask`'s return as in the paper (here: the ratio minus the paper's)",
              "0.68 to 0.95 on Ant and Walker", _compare_multitask_ratio_with_paper(), NONINFERIORITY_MARGIN),
        Claim("`oer` leads `random+dbc` by more on M-R than on M", "By 28 to 656, against 2 to 90",
              _compare_lead_across_qualities()),
        Claim("GEM, A-GEM, EWC and SI beat BC on average", "In 6 of 6", average_paired(mechanism_leads)),
        Claim("With DBC, 10,000 rows beat 1,000", "In 9 of 9", average_paired(buffer_gains)),
        Claim("DBC still beats BC at 10,000 rows", "In 9 of 9", average_paired(dbc_leads)),
        Claim("λ = 0.3 forgets more than λ = 3 (here: normalised BWT)", "In 6 of 6",
              _compare_replay_weights(0.3, 3, "normalized_bwt")),
        Claim("λ = 1 beats λ = 0.3", "In 6 of 6", _compare_replay_weights(1, 0.3)),
        Claim("λ = 1 beats λ = 3", "In 5 of 6", _compare_replay_weights(1, 3)),
        Claim("MBES is about as good with the distance between states as between Q-features",
              "A footnote, with no figure", compare_agents("oer", specify_agent("oer", distance="q-feature")),
              NONINFERIORITY_MARGIN),
    ])  # fmt: skip


_BREAKOUT_FIRST_DIRECTORY = "studies/breakout-first"


def _compute_mean_game_score(result: Result) -> float:
    return fmean(compute_final_scores(result))


def _compute_first_game_score(result: Result) -> float:
    return compute_final_scores(result)[0]


def _make_distillation_claims(name: str) -> list[Claim]:
    """Return the claims of the Q-distillation paper's Tables 3 and 4, for the agent `name`."""
    bce, mse, kl = (specify_agent(name, loss=loss) for loss in ("bce", "mse", "kl"))
    scores = query_scores(name, _compute_mean_game_score)
    # A teacher's normalised score is 1.
    gaps_to_teachers = {key: score - 1 for key, score in scores.items() if key.setting.quality == "M"}
    return [
        Claim("Distillation beats offline DQN", "Pong 15.5 against \N{MINUS SIGN}19.9; Up'n Down 6,336 against 3,878",
              compare_agents(name, "offline-dqn", _compute_mean_game_score)),
        Claim("The student is about as good as its teachers", "0.67 to 0.98 of their scores",
              gaps_to_teachers, NONINFERIORITY_MARGIN),
        Claim("Binary cross-entropy beats MSE", "Up'n Down 6,336 against 5,111",
              compare_agents(bce, mse, _compute_mean_game_score)),
        Claim("Binary cross-entropy beats KL", "Up'n Down 6,336 against 4,347",
              compare_agents(bce, kl, _compute_mean_game_score)),
        Claim("Atlantis, Demon Attack and Pong are kept about as well from encoded frames",
              "0.77 to 1.50 of the score from plain frames",
              compare_agents(specify_agent(name, codec="autoencoder"), name, _compute_first_game_score),
              NONINFERIORITY_MARGIN),
    ]  # fmt: skip


def _describe_episode_counts(name: str) -> str:
    """Return a sentence that counts the shipped runs of `name` and its variants that have a stored evaluation."""
    results = [*load_shipped_results("results"), *load_shipped_results(_BREAKOUT_FIRST_DIRECTORY)]
    paths = [get_evaluation_path(result) for result in results if get_base_name(result.agent.name) == name]
    count = f"{sum(path.exists() for path in paths)} of {len(paths)}"
    return f"Shipped runs of `{name}` and its variants that are scored on {EPISODE_COUNT} episodes per game: {count}."


def render_paper_distillation_claims() -> str:
    """Render the claims of the Q-distillation paper's tables for `q-distill-paper`."""
    name = "q-distill-paper"
    return f"{render_claims(_make_distillation_claims(name))}\n\n{_describe_episode_counts(name)}"


def render_distillation_claims() -> str:
    """Render all the claims of the Q-distillation paper for `q-distill`."""
    name = "q-distill"
    table = render_claims([
        *_make_distillation_claims(name),
        Claim("Breakout, as the first game, is kept better from plain frames than from encoded ones", "200 against 8",
              compare_agents(name, specify_agent(name, codec="autoencoder"), _compute_first_game_score,
                             directory=_BREAKOUT_FIRST_DIRECTORY)),
        Claim("Softmax targets beat argmax", "Argmax is unstable",
              compare_agents(name, specify_agent(name, targets="argmax"), _compute_mean_game_score)),
        Claim("The latest states beat a subsample", "Up'n Down 6,336 against 2,804",
              compare_agents(specify_agent(name, keep="latest"), name, _compute_mean_game_score, "1MiB")),
    ])  # fmt: skip
    return f"{table}\n\n{_describe_episode_counts(name)}"


TABLES = {
    "paper_returns": render_paper_returns,
    "oer_against_baselines": render_oer_against_baselines,
    "oer_other_claims": render_oer_other_claims,
    "paper_distillation_claims": render_paper_distillation_claims,
    "distillation_claims": render_distillation_claims,
}
