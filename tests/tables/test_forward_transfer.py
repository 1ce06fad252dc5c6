import pytest
from support import make_result
from support.table_results import (
    edit_result,
    get_records_by_agent,
    make_long_result,
    make_seed_results,
    make_two_point_result,
)

from corl_bench import leaderboard


def test_forward_transfer_with_two_curve_points_matches_manual_calculation():
    table = get_records_by_agent(
        [make_two_point_result("separate", 2, 6), make_two_point_result("quick", 6, 8), make_result([[1]], "no curve")]
    )
    assert table["quick"]["forward_transfer"] == pytest.approx((0.7 - 0.4) / (1 - 0.4))
    assert (table["separate"]["forward_transfer"], table["no curve"]["forward_transfer"]) == (0, None)


def make_curve_result(name, curves, *, seed=0, report_interval=1, **options):
    """Return a 60-step run whose score is `seed + step / 10`, with the snapshots that `curves` selects."""
    reported_steps = range(report_interval, 60, report_interval)
    steps = [step for step in reported_steps if step * curves // 60 > (step - report_interval) * curves // 60]
    curve = [{"step": step, "episode_returns": [[seed + step / 10]]} for step in steps]
    result = make_result([[seed + 6]], name, seed=seed, steps=60, curves=curves, **options)
    return edit_result(result, lambda document: document["stages"][0].update(curve=curve))


@pytest.mark.parametrize("report_interval", [1, 7])
@pytest.mark.parametrize(("curves", "point_count"), [(2, 2), (3, 1), (5, 5), (10, 10), (15, 5), (10**9, 10)])
def test_forward_transfer_against_same_run_is_zero_at_any_curves(curves, point_count, report_interval):
    results = [make_curve_result("separate", 10, seed=seed, report_interval=report_interval) for seed in range(3)]
    results.append(make_curve_result("copy", curves, seed=1, report_interval=report_interval))
    row = get_records_by_agent(results)["copy"]
    assert row["forward_transfer"] == 0
    assert (row["forward_transfer_seeds"], row["forward_transfer_points"]) == (1, point_count)


def test_forward_transfer_cell_shows_seed_count_and_reduced_point_count():
    results = [make_curve_result(name, 10, seed=seed) for name in ("separate", "same") for seed in range(2)]
    results += [make_curve_result("same", 10, seed=2), make_curve_result("coarse", 4)]
    lines = leaderboard(results).splitlines()
    assert any(" same " in line and "0.00 (n=2) " in line for line in lines)
    assert any(" coarse " in line and "0.00 (n=1, 2 pt) " in line for line in lines)


def test_forward_transfer_without_common_seed_uses_all_baseline_seeds():
    results = [make_curve_result("separate", 2, seed=seed) for seed in (0, 2)]
    row = get_records_by_agent([*results, make_curve_result("other", 2, seed=3)])["other"]
    assert (row["forward_transfer"], row["forward_transfer_seeds"]) == (pytest.approx((0.75 - 0.55) / 0.45), 1)


@pytest.mark.parametrize(
    "own_results",
    [
        [
            edit_result(
                make_two_point_result("separate", 0, 0), lambda document: document["inputs"]["agent"].update(code="own")
            )
        ],
        make_seed_results("separate", [1, 2, 3], config="own"),
        [
            edit_result(
                make_two_point_result("separate", 0, 0), lambda document: document["settings"].update(isolate=False)
            )
        ],
    ],
    ids=["fewer seeds", "no curves", "not isolated"],
)
def test_forward_transfer_with_second_separate_row_keeps_baseline(own_results):
    baseline = make_two_point_result("separate", 2, 6)
    second_seed = edit_result(baseline, lambda document: document["settings"].update(seed=1))
    table = get_records_by_agent([*own_results, baseline, second_seed, make_two_point_result("quick", 6, 8)])
    assert table["quick"]["forward_transfer"] == pytest.approx(0.5)


def test_forward_transfer_with_different_task_orders_compares_each_task_with_itself():
    def make_ordered_result(name, seed, task_order):
        first, second = ([2, 6][index] for index in task_order)

        def add_curves(document):
            for stage, cells in zip(document["stages"], ([[first]], [[first], [second]]), strict=True):
                stage["curve"] = [{"step": 5, "episode_returns": cells}]

        result = make_long_result([[first], [first, second]], name, seed=seed, task_order=task_order, curves=2)
        return edit_result(result, add_curves)

    table = get_records_by_agent([make_ordered_result("separate", 0, [0, 1]), make_ordered_result("same", 1, [1, 0])])
    assert table["same"]["forward_transfer"] == 0
