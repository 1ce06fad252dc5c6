"""Leaderboard tables: grouping, ranking, statistics and output formats."""
