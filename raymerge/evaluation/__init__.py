"""Running a model on rows, and turning its predictions into scores."""
