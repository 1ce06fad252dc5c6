import pytest

from leaderboard.pages.scores import RunKey, Setting, average_paired, subtract_paired
from leaderboard.pages.verdicts import Estimate


def make_scores(**scores_by_sequence):
    """Return scores whose seeds are the indices in each sequence's list."""
    return {
        RunKey(Setting(sequence, "M"), seed): score
        for sequence, scores in scores_by_sequence.items()
        for seed, score in enumerate(scores)
    }


@pytest.mark.parametrize(
    ("differences", "margin", "expected_text", "expected_verdict"),
    [
        # t(2) = 4.303 and the standard error is 0.1 / √3.
        ([0.3, 0.4, 0.5], 0, "+0.400 ± 0.248 (1 setting, 3 seeds)", "reproduced"),
        ([0.1, 0.2, 0.3], 0, "+0.200 ± 0.248 (1 setting, 3 seeds)", "undecided"),
        ([0.1, 0.2, 0.3], 0.1, "+0.200 ± 0.248 (1 setting, 3 seeds)", "reproduced"),
        ([-0.3, -0.4, -0.5], 0.1, "\N{MINUS SIGN}0.400 ± 0.248 (1 setting, 3 seeds)", "not reproduced"),
        ([-0.3, -0.4, -0.5], 0.2, "\N{MINUS SIGN}0.400 ± 0.248 (1 setting, 3 seeds)", "undecided"),
        ([-0.01, 0.0, 0.01], 0, "+0.000 ± 0.025 (1 setting, 3 seeds)", "equivalent"),
        ([0.019, 0.02, 0.021], 0, "+0.020 ± 0.002 (1 setting, 3 seeds)", "equivalent"),
        ([0.02, 0.03, 0.04], 0, "+0.030 ± 0.025 (1 setting, 3 seeds)", "reproduced"),
        ([-0.02, -0.03, -0.04], 0, "\N{MINUS SIGN}0.030 ± 0.025 (1 setting, 3 seeds)", "not reproduced"),
        ([-0.01, 0.0, 0.01], 0.1, "+0.000 ± 0.025 (1 setting, 3 seeds)", "reproduced"),
        ([0.9, 0.9], 0, "+0.900 (1 setting, 2 seeds)", "undecided"),
        ([], 0, "not run", "undecided"),
    ],
)
def test_estimate_of_one_setting_matches_the_t_interval(differences, margin, expected_text, expected_verdict):
    estimate = Estimate.from_differences(make_scores(ant=differences))
    assert (str(estimate), estimate.evaluate_claim(margin)) == (expected_text, expected_verdict)


def test_estimate_of_one_seed_in_many_settings_is_undecided_without_an_interval():
    estimate = Estimate.from_differences(make_scores(ant=[0.89], walker=[0.9], cheetah=[0.91]))
    assert (str(estimate), estimate.evaluate_claim()) == ("+0.900 (3 settings, 1 seed)", "undecided")


def test_estimate_with_unequal_seed_counts_averages_the_seeds_that_all_settings_have():
    estimate = Estimate.from_differences(make_scores(ant=[0.6, 0.1, 1.0, 99], walker=[0.0, 0.7, 0.0]))
    assert estimate.seed_means == pytest.approx([0.3, 0.4, 0.5])
    assert str(estimate) == "+0.400 ± 0.248 (2 settings, 3 seeds)"


def test_paired_arithmetic_with_unequal_keys_keeps_the_common_keys():
    scores, other_scores = make_scores(ant=[5, 7, 9]), make_scores(ant=[1, 2], walker=[3])
    assert subtract_paired(scores, other_scores) == make_scores(ant=[4, 5])
    assert average_paired([scores, other_scores]) == make_scores(ant=[3, 4.5])
