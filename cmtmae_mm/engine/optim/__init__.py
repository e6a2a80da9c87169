"""Parameter groups, the optimiser wrapper and learning-rate schedulers."""
