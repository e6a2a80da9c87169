"""The hooks that the pre-training configs name."""
