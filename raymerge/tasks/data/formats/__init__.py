"""Reads each file format as records."""
