"""Checkpoints, adapters, model families and the export."""
