"""A merge rule by itself, with a search of each expert's weight."""
