import enum
import json
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import safetensors.numpy
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from corl_bench import (
    AgentError,
    Budget,
    BudgetExceeded,
    ReplayBuffer,
    StorageError,
    memory_bytes,
)
from corl_bench.core.budget import enforce_budget
from corl_bench.core.memory import dumps, loads

shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
dtypes = arrays.boolean_dtypes() | arrays.integer_dtypes(endianness="=") | arrays.floating_dtypes(endianness="=")
leaves = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | arrays.arrays(dtypes, shapes)
)
keys = st.text(max_size=5) | st.integers()
trees = st.recursive(
    leaves, lambda children: st.lists(children) | st.tuples(children, children) | st.dictionaries(keys, children)
)


def assert_trees_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(actual, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(actual, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_trees_equal(*pair)
    elif isinstance(actual, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected or (actual != actual and expected != expected)


@given(st.dictionaries(keys, trees, max_size=4))
def test_round_trip_any_memory_preserves_values_types_and_cost(memory):
    restored = loads(dumps(memory))
    assert_trees_equal(restored, memory)
    assert memory_bytes(restored) == memory_bytes(memory)


def test_memory_bytes_mixed_entries_equals_hand_computed_cost():
    memory = {"a": np.zeros((3, 5), np.float32), "b": [1.0, 2, True], "c": {"d": "é", "e": None, "f": np.int16(1)}}
    assert memory_bytes(memory) == 60 + 17 + 2 + 0 + 2


def test_round_trip_torch_and_jax_arrays_returns_equal_numpy_arrays():
    layer = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    bfloat16_arrays = {"torch": layer.weight.T.bfloat16(), "jax": jnp.arange(4, dtype=jnp.bfloat16)}
    restored = loads(dumps({"layer": layer.state_dict(), "optimizer": optimizer.state_dict(), **bfloat16_arrays}))
    np.testing.assert_array_equal(restored["layer"]["weight"], layer.weight.detach().numpy(), strict=True)
    assert restored["layer"]["weight"].flags.writeable
    assert restored["optimizer"]["state"][0]["step"] == 1
    assert memory_bytes(bfloat16_arrays) == 2 * (6 + 4)
    assert restored["torch"].dtype == restored["jax"].dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(restored["torch"].astype(np.float32), bfloat16_arrays["torch"].float().detach())


def test_loads_format_1_file_restores_every_entry_and_dumps_reproduces_it():
    content = (Path(__file__).parents[1] / "released" / "0.1.0" / "memory-format-1.safetensors").read_bytes()
    expected = {
        "weight": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        7: [None, True, 2**70, 0.5, "é", b"\x00\xff", (np.int16(3), np.array(1.5))],
        "half": np.array([1, -2], ml_dtypes.bfloat16),
        "empty": {"rows": np.zeros((0, 4), np.uint8)},
    }
    assert_trees_equal(loads(content), expected)
    assert dumps(expected) == content


@pytest.mark.parametrize(
    ("format_version", "node", "message"), [(3, {"dict": []}, "newer corl-bench"), (2, {"class": "os.stat"}, "unknown")]
)
def test_loads_unknown_format_or_node_raises_storage_error(format_version, node, message):
    layout = json.dumps({"format_version": format_version, "memory": node}).encode()
    with pytest.raises(StorageError, match=message):
        loads(safetensors.numpy.save({"layout": np.frombuffer(layout, np.uint8)}))


@pytest.mark.parametrize(
    "make_value",
    [
        lambda: OrderedDict(b=1, a=2),
        lambda: Counter({30: 1, 60: 2}),
        lambda: bytearray(b"ab"),
        lambda: -(7**9_000),
        lambda: np.array([1, -2], ml_dtypes.int4),
        lambda: [np.ones(2)] * 2,
    ],
)
def test_dumps_format_2_entry_marks_the_file_and_round_trips(make_value):
    content = dumps({"entry": make_value()})
    assert_trees_equal(loads(content), {"entry": make_value()})
    assert json.loads(safetensors.numpy.load(content)["layout"].tobytes())["format_version"] == 2


@pytest.mark.parametrize("dtype_name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_round_trip_float8_keeps_dtype_and_values_at_one_byte_each(dtype_name):
    values = [0.25, 1.0, 8.0]
    memory = {"torch": torch.tensor(values).to(getattr(torch, dtype_name)), "jax": jnp.array(values, dtype_name)}
    assert memory_bytes(memory) == 6
    for array in loads(dumps(memory)).values():
        assert (array.dtype.name, array.astype(float).tolist()) == (dtype_name, values)


def test_memory_bytes_tied_parameters_are_charged_and_stored_once():
    trunk = torch.nn.Linear(64, 64)
    network = torch.nn.ModuleList([torch.nn.Sequential(trunk, torch.nn.Linear(64, 2)) for _ in range(5)])
    expected_bytes = sum(parameter.nbytes for parameter in network.parameters())
    content = dumps({"network": network.state_dict()})
    restored = loads(content)
    assert memory_bytes({"network": network.state_dict()}) == memory_bytes(restored) == expected_bytes
    assert len(content) < expected_bytes + trunk.weight.nbytes
    assert restored["network"]["0.0.weight"] is restored["network"]["4.0.weight"]


def test_memory_bytes_aliases_transposes_and_reshapes_are_free_and_slices_and_copies_are_not():
    tensor, jax_array = torch.arange(12.0).reshape(3, 4), jnp.arange(5.0)
    tied = [tensor.T, tensor, tensor.numpy(), tensor.flatten(), tensor[None], jax_array, jax_array]
    assert memory_bytes({"tied": tied}) == 48 + 20
    assert memory_bytes({"untied": [tensor, tensor.clone(), tensor[:2], tensor[:, 1]]}) == 48 + 48 + 32 + 12
    assert memory_bytes({"expanded": [tensor[0, 0], tensor[0, 0].expand(10)]}) == 4 + 40


def test_memory_bytes_converted_copies_are_never_tied_by_a_reused_address():
    scalars = [np.float32(value) for value in range(100)]
    assert memory_bytes({"scalars": scalars}) == 400
    assert loads(dumps({"scalars": scalars})) == {"scalars": scalars}


@given(st.data())
def test_round_trip_views_of_one_buffer_keeps_values_and_cost_equals_stored_bytes(data):
    base = np.arange(24, dtype=np.int16)
    views = []
    for _ in range(data.draw(st.integers(1, 6))):
        view = base.reshape(data.draw(st.sampled_from([(24,), (4, 6), (2, 3, 4), (2, 1, 12)])))
        view = view[data.draw(st.sampled_from([(), np.s_[1:], np.s_[::-1], np.s_[..., ::2], np.s_[:0], np.s_[:1]]))]
        views.append(view.transpose(data.draw(st.permutations(range(view.ndim)))))
    content = dumps({"views": views})
    assert_trees_equal(loads(content), {"views": views})
    stored_bytes = sum(blob.nbytes for name, blob in safetensors.numpy.load(content).items() if name != "layout")
    assert memory_bytes({"views": views}) == memory_bytes(loads(content)) == stored_bytes


def test_memory_bytes_keys_are_free_up_to_4_kib_per_task():
    memory = {f"{index:0256}": True for index in range(16)}
    assert memory_bytes(memory) == 16
    memory |= {"é": True, 5: True}
    assert memory_bytes(memory) == 18 + 2 + 8
    assert memory_bytes(memory, task_count=2) == 18
    assert enforce_budget(Budget(18, 0), memory, task_count=2, sequence_name="toy", tiers=[]) == 18
    with pytest.raises(BudgetExceeded, match=r"Largest: \(keys\) 10 B"):
        enforce_budget(Budget(18, 0), memory, task_count=1, sequence_name="toy", tiers=[])


@pytest.mark.parametrize(
    ("item", "item_bytes"), [(None, 1), ([], 1), ({}, 1), ((), 1), ("", 1), (b"", 1), (np.zeros((0, 2**32), bool), 7)]
)
def test_memory_bytes_structure_is_charged_beyond_1_kib_per_task(item, item_bytes):
    assert memory_bytes({"items": [item] * 100}) == 0
    assert memory_bytes({"items": [item] * 5_000}, task_count=2) == 2 + 5_000 * item_bytes - 2 * 1024


def test_memory_bytes_references_to_tied_arrays_count_as_structure():
    assert memory_bytes({"items": [np.zeros(3, np.uint8)] * 1_000}) == 3 + 2 + 1_000 * 2 + 999 * 8 - 1024


class Phase(enum.IntEnum):
    WARM_UP = 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make_value", "message"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse_coo.*to_dense"),
        (lambda: torch.eye(3).to_sparse_csr(), "sparse_csr.*to_dense"),
        (lambda: scipy.sparse.eye_array(3), "toarray"),
        (lambda: np.ma.masked_less(np.arange(3), 1), "MaskedArray.*mask"),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), "cannot be converted"),
        (lambda: np.matrix([[1]]), "matrix"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "int_repr"),
        (lambda: torch.empty(2, device="meta"), "cannot be converted"),
        (lambda: jax.random.key(0), "key_data"),
        (lambda: optax.adam(1e-3).init(np.zeros(3, np.float32)), "ScaleByAdamState.*jax.tree.leaves"),
        (lambda: defaultdict(list), r"defaultdict.*dict\(\)"),
        (lambda: Phase.WARM_UP, "Phase"),
        (lambda: {Phase.WARM_UP: 1}, "has the key"),
    ],
)
def test_memory_bytes_value_that_would_not_round_trip_raises_with_its_key_path(make_value, message):
    with pytest.raises(AgentError, match=f"outer/inner.*{message}"):
        memory_bytes({"outer": {"inner": make_value()}})


def make_cyclic_memory():
    memory = {}
    memory["again"] = memory
    return memory


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        (None, "must be a dict"),
        ({"a": {"b": np.array([{}])}}, "a/b has dtype object"),
        ({"net": torch.nn.ReLU()}, "state_dict"),
        ({"replay": ReplayBuffer(1)}, "to_memory"),
        ({(1, 2): 0}, "keys must be"),
        (make_cyclic_memory(), "contain itself"),
    ],
)
def test_memory_bytes_invalid_memory_raises_with_the_cause(memory, message):
    with pytest.raises(AgentError, match=message):
        memory_bytes(memory)
