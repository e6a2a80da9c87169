"""Putting a model to work: `predict`, `evaluate`, `load_model` and `export`."""
