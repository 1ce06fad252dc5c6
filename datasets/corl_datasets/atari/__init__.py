"""The DQN teachers of the Atari pairs, and the datasets that they generate."""
