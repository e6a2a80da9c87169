"""Workarounds for the OpenMMLab releases and torch. Each file says when it can go."""
