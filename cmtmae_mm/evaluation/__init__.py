"""Measuring an encoder without training it."""
