"""Estimates a run's memory and time, and fits the run to its budget."""
