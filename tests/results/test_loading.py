import pytest
from support import make_result
from support.table_results import get_records

from corl_bench import Result, StorageError, UsageError, leaderboard

RETURNS = [[10], [6, 8], [4, 9, 5]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:50], "not JSON"),
        (lambda text: text.replace('"format_version":2', '"format_version":3'), "Upgrade"),
        (lambda text: text.replace("[6.0]", "[NaN]"), "stages.1.episode_returns"),
        (lambda text: text.replace("[6.0],", ""), "task 2 should have"),
        (lambda text: text.replace('"memory_bytes":100', '"memory_bytes":2000000'), "over the budget"),
    ],
)
def test_load_results_with_corrupt_file_warns_and_reads_the_others(tmp_path, edit, message):
    make_result(RETURNS, "good").save(tmp_path / "good.json")
    (tmp_path / "unrelated.json").write_text("[1]")
    (tmp_path / "bad.json").write_text(edit(make_result(RETURNS).model_dump_json()))
    with pytest.warns(UserWarning, match=f"bad.json.*{message}") as caught:
        assert [row["agent"] for row in get_records(tmp_path)] == ["good"]
    assert len(caught) == 1
    with pytest.raises(StorageError, match=message):
        Result.load(tmp_path / "bad.json")


def test_load_results_with_bom_crlf_and_uppercase_suffix_reads_the_same_result(tmp_path):
    result = make_result(RETURNS)
    (tmp_path / "R.JSON").write_text(result.model_dump_json(indent=2), encoding="utf-8-sig", newline="\r\n")
    assert get_records(tmp_path) == get_records(result)


def test_leaderboard_with_empty_or_missing_directory_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match=f"No valid result.json found in .*{tmp_path.name}"):
        leaderboard(tmp_path)
    with pytest.raises(UsageError, match="no file or directory"):
        leaderboard(tmp_path / "missing")
