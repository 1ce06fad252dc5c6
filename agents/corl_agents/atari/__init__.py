"""Agents for the Atari pairs."""
