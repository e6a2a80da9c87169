"""Reading labels as annotation tools export them, and turning them into samples."""
