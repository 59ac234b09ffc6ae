"""Writes a run's output folder without harming the user's files in it."""
