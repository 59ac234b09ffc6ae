"""The typed job. Nothing here imports torch, so a mistake is reported at once."""
