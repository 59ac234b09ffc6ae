"""Reaches files in a bucket, on the model hub or on the driver's node."""
