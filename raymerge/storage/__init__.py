"""Reads and writes files, wherever they are kept."""
