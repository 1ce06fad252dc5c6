import numpy as np
import pytest
from support import make_result

from corl_bench import UsageError, compute_bwt, compute_per, leaderboard
from corl_bench.results.metrics import METRICS, Display, Metric
from corl_bench.tables.formats import FORMATS

RETURNS = [[10], [6, 8], [4, 9, 5]]


def test_result_metrics_match_manual_calculation():
    result = make_result(RETURNS)
    np.testing.assert_array_equal(result.returns, [[10, np.nan, np.nan], [6, 8, np.nan], [4, 9, 5]])
    assert (result.per, result.bwt) == (6, (6 - 1) / 2)
    assert (result.normalized_per, result.normalized_bwt) == pytest.approx((0.6, 0.25))
    assert make_result([[3]]).bwt == 0


def test_compute_per_and_bwt_accept_nested_lists_with_unmeasured_cells():
    returns = [[10, None, None], [None, 8, None], [4, 9, 5]]
    assert (compute_per(returns), compute_bwt(returns)) == (6, 2.5)


@pytest.mark.parametrize("compute", [compute_per, compute_bwt])
@pytest.mark.parametrize(
    ("returns", "message"),
    [(RETURNS, "N x N"), ([], "N x N"), ([[1, 2]], r"shape \(1, 2\)"), ([[1, 2], [np.nan, 3]], "NaN in column 0")],
)
def test_compute_per_and_bwt_refuse_an_invalid_matrix(compute, returns, message):
    with pytest.raises(UsageError, match=message):
        compute(returns)


@pytest.mark.parametrize("format", FORMATS)
def test_leaderboard_with_added_metric_shows_it_in_every_format(format):
    metric = Metric("worst", "worst", "lowest return.", lambda result: 43.5, display=Display.ALL)
    METRICS.append(metric)
    try:
        text = leaderboard(make_result(RETURNS), format)
    finally:
        METRICS.remove(metric)
    assert "worst" in text and "43.5" in text
    assert ("worst: lowest return." in text) == (format not in ("csv", "long-csv", "json"))
