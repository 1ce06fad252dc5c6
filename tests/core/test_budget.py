import numpy as np
import pytest

from corl_bench import (
    Budget,
    BudgetExceeded,
    UsageError,
    make_sequence,
)
from corl_bench.core.budget import enforce_budget


def test_enforce_budget_one_byte_over_the_limit_raises_and_suggests_a_tier():
    sequence = make_sequence("cheetah-vel")
    limit_bytes = 128 * 1024 + 2 * 1000 * (4 * (20 + 6 + 1 + 20) + 1)
    arguments = {"task_count": 2, "sequence_name": sequence.name, "tiers": list(sequence.tiers)}
    assert enforce_budget(sequence.budget(), {"x": np.zeros(limit_bytes, np.uint8)}, **arguments) == limit_bytes
    with pytest.raises(BudgetExceeded, match=r'(?s)task 2 of cheetah-vel.*"1k" allows 497 KiB.*a/x 497 KiB.*"10k"'):
        enforce_budget(sequence.budget(), {"a": {"x": np.zeros(limit_bytes + 1, np.uint8)}}, **arguments)


def test_sequence_budget_resolves_valid_names_and_rejects_invalid_values():
    sequence = make_sequence("ant-dir")
    assert sequence.budget(0).get_limit_bytes(5) == 128 * 1024
    assert sequence.budget("1K") == sequence.budget()
    assert sequence.budget("10+2") == Budget(10, 2)
    assert sequence.budget("unlimited").is_unlimited
    with pytest.raises(UsageError, match="Did you mean '10k'"):
        sequence.budget("10kb")
    with pytest.raises(UsageError, match="non-negative integer"):
        Budget(-1, 0)
