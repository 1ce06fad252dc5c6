"""Process isolation, with no knowledge of RL."""
