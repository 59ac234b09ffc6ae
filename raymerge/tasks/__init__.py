"""Task kinds, their data, and the scorers and metrics that judge predictions."""
