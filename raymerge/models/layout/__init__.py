"""Describes a model's layers, its linear weights and the part of it that is merged."""
