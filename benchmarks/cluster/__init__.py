"""Searches on clusters of real Ray nodes, all on this machine."""
