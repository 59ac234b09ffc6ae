"""Checks that the experts can be merged with the base and with each other."""
