"""What to try next, on which rows, and the record of it."""
