"""Holds a package for each method, with its options, its stages and its search space."""
