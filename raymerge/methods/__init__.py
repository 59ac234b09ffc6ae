"""Merge rules and solvers.

A rule takes the experts' task vectors for one tensor, and gives the merged task vector. Each is
read from disk when it is asked for, so a rule that keeps none of them, nor a view of one, takes
the same memory for any number of experts.
"""
