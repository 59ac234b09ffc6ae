"""Finds checkpoints and adapters, and reads their tensors under the live model's names."""
