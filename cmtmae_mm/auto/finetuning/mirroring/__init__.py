"""Decides from the training photos whether they may be mirrored."""
