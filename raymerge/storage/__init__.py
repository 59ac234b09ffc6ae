"""Files that aren't on this machine's disk: those in a bucket, and the driver's on another node."""
