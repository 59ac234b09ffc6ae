"""Making a candidate's weights from the base, the anchor and a solver's tensors."""
