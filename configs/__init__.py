"""The shipped configs; this file lets the wheel carry them."""
