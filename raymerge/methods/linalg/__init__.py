"""Holds the decompositions and the weighted sums that several methods share."""
