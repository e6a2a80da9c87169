"""Workarounds for the OpenMMLab releases. Each file says when it can go."""
