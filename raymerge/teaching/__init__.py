"""The experts as teachers: their outputs on unlabelled rows, and a model that learns from them."""
