"""Reads the task heads and pooling modules that lie outside the merged backbone."""
