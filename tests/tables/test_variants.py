import pytest
from support import make_result
from support.table_results import get_records

from corl_bench import leaderboard


def test_variants_with_equal_names_get_separate_rows_and_only_isolated_ones_a_rank():
    variants = {1: {"config": 1}, 2: {"config": 2}, 9: {"isolate": False}}
    table = get_records(
        [make_result([[per]], seed=seed, **options) for per, options in variants.items() for seed in range(3)]
    )
    assert [row["rank"] for row in table] == [1, 2, None]
    assert len({row["agent"] for row in table}) == 3


@pytest.mark.parametrize(("steps", "hash_count"), [(10, 2), (20, 0)])
def test_variants_with_equal_names_get_a_hash_only_at_equal_step_counts(steps, hash_count):
    results = [make_result([[1]], config=1), make_result([[1]], config=2, sequence="other", steps=steps)]
    assert leaderboard(results).count("agent #") == hash_count
