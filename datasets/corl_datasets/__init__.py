"""Trains the behaviour policies of corl_bench, ships them, and rolls them out into Minari datasets."""
