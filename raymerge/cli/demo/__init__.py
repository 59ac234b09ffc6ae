"""A whole search with nothing prepared."""
