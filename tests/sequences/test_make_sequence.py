import pytest

from corl_bench import UsageError, make_sequence


@pytest.mark.parametrize("spelling", ["M-R", "m-r", "MR", "medium-random", " Medium_Random "])
def test_make_sequence_with_alternative_spelling_gives_the_same_sequence(spelling):
    assert make_sequence("Ant-Dir", spelling) == make_sequence("ant-dir", "M-R")


def test_make_sequence_with_unknown_name_suggests_the_closest_match():
    with pytest.raises(UsageError, match="Did you mean 'cheetah-vel'"):
        make_sequence("cheeta")
    with pytest.raises(UsageError, match="Did you mean 'medium-random'"):
        make_sequence("ant-dir", "medium-rand")


def test_make_sequence_with_nonstandard_order_changes_the_name():
    standard, reordered = make_sequence("ant-dir"), make_sequence("ant-dir", order=[4, 0])
    assert (reordered.name, reordered.tasks) == ("ant-dir[4,0]", (standard[4], standard[0]))
    assert make_sequence("ant-dir", order=range(5)) == standard


@pytest.mark.parametrize("order", [[], [0, 0], [5], [-1]])
def test_make_sequence_with_invalid_order_raises(order):
    with pytest.raises(UsageError, match="order"):
        make_sequence("ant-dir", order=order)
