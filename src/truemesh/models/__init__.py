"""The model families, and finding a model by name."""
