"""Reading, checking and writing Hugging Face checkpoints."""
