import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st

from corl_bench.envs.observations import ObservationConverter, convert_space

LEAF_SPACES = st.sampled_from(
    [
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Box(-1, 1, (), np.float32),
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [0, -2]]),
        spaces.MultiBinary(2),
    ]
)


def make_composite_spaces(children):
    dictionaries = st.dictionaries(st.sampled_from("abc"), children, min_size=1)
    tuples = st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)
    return tuples | dictionaries.map(lambda entries: spaces.Dict(list(entries.items())))


@given(make_composite_spaces(LEAF_SPACES | make_composite_spaces(LEAF_SPACES)))
def test_convert_single_and_batched_observations_equals_gymnasium_flatten(space):
    space.seed(0)
    samples, converter = [space.sample() for _ in range(3)], ObservationConverter(space)
    expected = np.array([spaces.flatten(space, sample) for sample in samples], convert_space(space).dtype)
    batch = concatenate(space, samples, create_empty_array(space, 3))
    np.testing.assert_array_equal(converter.convert(batch, (3,)), expected, strict=True)
    np.testing.assert_array_equal(converter.convert(samples[0]), expected[0], strict=True)
    assert expected[0] in convert_space(space)
