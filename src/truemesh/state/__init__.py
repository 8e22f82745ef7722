"""Initial weights, the optimizer, checkpoints and Hugging Face files."""
