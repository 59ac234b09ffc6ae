"""Metrics: how the statistics of a task's rows become its score and its standard error."""
