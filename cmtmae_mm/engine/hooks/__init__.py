"""The hooks of pre-training."""
