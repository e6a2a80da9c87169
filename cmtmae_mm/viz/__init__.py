"""Pictures of masks and of what a model sees, and the HTML reports."""
