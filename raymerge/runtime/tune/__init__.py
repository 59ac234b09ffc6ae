"""The adapters that let Ray Tune schedule the trials."""
