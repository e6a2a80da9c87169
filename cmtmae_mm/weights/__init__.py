"""Files of weights: reading, writing and converting them."""
