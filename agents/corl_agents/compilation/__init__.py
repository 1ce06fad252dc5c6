"""Compilation of training steps. No other package uses a private torch API."""
