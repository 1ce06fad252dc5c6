"""Generates the tables in the docs, and the README's figure, from the shipped results."""
