"""Bayesian Model Merging (Li et al., arXiv 2605.12843)."""
