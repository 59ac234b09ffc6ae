"""From hyperparameters to weights."""
