"""Two-sided BMM: moments of the inputs and of the output gradients, and the solve with them."""
