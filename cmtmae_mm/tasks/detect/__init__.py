"""Detection: boxes, and masks if the labels have them."""
