"""Label readers, one for each format."""
