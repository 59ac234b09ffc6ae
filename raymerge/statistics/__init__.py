"""Gram statistics and the store that keeps them."""
