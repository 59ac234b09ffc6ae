"""Merge rules, the assembly of a candidate's weights, and the spaces that a search varies."""
