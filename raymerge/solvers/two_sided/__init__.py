"""Two-sided BMM, which solves in rounds with moments of inputs and of output gradients."""
