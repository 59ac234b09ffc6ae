"""Data files, their rows as tokens, and the marks that answers earn."""
