"""The teachers' outputs on calibration rows, and a model that learns from them."""
