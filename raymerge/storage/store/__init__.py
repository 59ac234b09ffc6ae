"""Keeps statistics and predictions under hashes of what they depend on."""
