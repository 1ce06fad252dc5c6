import sys

import pytest
from support import FAST_RUN_OPTIONS, Linear, make_result

from corl_bench import Result, SavedRun, UsageError, leaderboard, make_sequence, run
from corl_bench.tables.validation import validate_results

PLUGIN_SOURCE = """
from dataclasses import replace
from support import make_small_sequence

def make_speeds(quality):
    return replace(make_small_sequence(quality=quality, tasks=2), name="speeds")
"""
ENTRY_POINTS = """
[corl_bench.sequences]
speeds = sequence_plugin:make_speeds
Ant_Dir = sequence_plugin:make_speeds
misnamed = sequence_plugin:make_speeds
missing = sequence_plugin:missing_function
"""


@pytest.fixture(autouse=True)
def _install_plugin(tmp_path, monkeypatch):
    metadata_directory = tmp_path / "site" / "sequence_plugin-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: sequence-plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site" / "sequence_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    sys.modules.pop("sequence_plugin", None)


def test_make_sequence_registered_name_applies_quality_and_order():
    sequence = make_sequence("Speeds", "expert", order=[1, 0])
    assert (sequence.name, sequence.quality, sequence[0].name) == ("speeds[1,0]", "E", "cheetah-vel-1")


def test_make_sequence_standard_name_ignores_the_entry_point():
    assert len(make_sequence("Ant_Dir")) == 5
    assert "sequence_plugin" not in sys.modules


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("speed", "Did you mean 'speeds'"),
        ("misnamed", "must return a TaskSequence named 'misnamed'"),
        ("missing", "sequence_plugin:missing_function raised AttributeError"),
    ],
)
def test_make_sequence_unknown_name_or_invalid_entry_point_raises_usage_error(name, message):
    with pytest.raises(UsageError, match=message):
        make_sequence(name)


def test_list_commands_show_a_registered_sequence(cli):
    assert "Sequences from installed packages: speeds, misnamed, missing." in cli("list")[1]
    assert "sequence_plugin" not in sys.modules
    assert "small/cheetah-vel-1/medium-v0" in cli("datasets", "list", "speeds")[1]


def test_result_that_names_a_registered_sequence_is_read_without_importing_it(tmp_path):
    make_result([[1.0]], sequence="speeds").save(tmp_path / "result.json")
    result = Result.load(tmp_path / "result.json")
    assert "speeds" in leaderboard([result])
    assert validate_results(result)[1]
    assert "sequence_plugin" not in sys.modules


def test_saved_run_on_a_registered_sequence_finds_it_by_name(sequence, tmp_path):
    result = run(Linear(), make_sequence("speeds", "M-R"), out=tmp_path / "runs", isolate=False, **FAST_RUN_OPTIONS)
    assert SavedRun(tmp_path / "runs", Linear()).result == result
