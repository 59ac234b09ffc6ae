"""Gives a search calibration rows where the job has none: written by a model, or from a pool."""
