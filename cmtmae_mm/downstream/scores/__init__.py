"""What the tasks' scores are made of, and how they are shown."""
