from unittest import mock

import pytest

from corl_bench import UsageError
from leaderboard.pages import atari_evaluations, claims
from leaderboard.pages.atari_evaluations import compute_final_scores, evaluate_saved_runs
from leaderboard.pages.queries import select_results, specify_agent


@pytest.fixture
def saved_run_class(tmp_path, monkeypatch):
    """A mock of `SavedRun` whose returns are 0 and 10,000. Evaluations are stored in a temporary directory."""
    saved_run_class = mock.create_autospec(atari_evaluations.SavedRun)
    saved_run_class.return_value.evaluate.return_value = [[0.0] * 50, [10_000.0] * 50]
    monkeypatch.setattr(atari_evaluations, "SavedRun", saved_run_class)
    monkeypatch.setattr(atari_evaluations, "EVALUATION_DIRECTORY", tmp_path / "evaluations")
    return saved_run_class


def test_evaluate_saved_runs_with_a_variant_evaluates_it_once_and_changes_its_claim(saved_run_class, tmp_path):
    result = select_results(specify_agent("q-distill", loss="mse"))[0]
    result.save(tmp_path / "result.json")
    assert compute_final_scores(result) == pytest.approx(result.normalized_returns[-1])
    previous_lines = claims.TABLES["distillation_claims"]().splitlines()
    for _ in range(2):
        evaluate_saved_runs(tmp_path)
    saved_run_class.return_value.evaluate.assert_called_once_with(episodes=50)
    assert saved_run_class.call_args.args[1].name == "q-distill[loss=mse]"
    # The references are -20.21 and 19.27 on Pong, and 436.7 and 10,847.1 on Up'n Down.
    assert compute_final_scores(result) == pytest.approx([0.5119, 0.9186], abs=1e-4)
    claim, footer = (line for line in claims.TABLES["distillation_claims"]().splitlines() if line not in previous_lines)
    assert "beats MSE" in claim
    assert ": 1 of " in footer
    other_seed = result.model_copy(update={"settings": result.settings.model_copy(update={"seed": 1})})
    assert compute_final_scores(other_seed) == pytest.approx(result.normalized_returns[-1])


def test_evaluate_saved_runs_with_only_another_agent_raises_usage_error(saved_run_class, tmp_path):
    select_results("oer")[0].save(tmp_path / "result.json")
    with pytest.raises(UsageError, match="No finished run of q-distill"):
        evaluate_saved_runs(tmp_path)
