"""Follows a group of workers through the polish, and keeps what it makes in the store."""
