"""The runners, the pre-training loop and the optimisers."""
