import gymnasium
import pytest


@pytest.fixture
def short_episodes(sequence, monkeypatch):
    """Ends the episodes that this process evaluates after five steps."""
    monkeypatch.setattr(gymnasium.spec(sequence[0].env_id), "max_episode_steps", 5)
