"""A masker, a loss term, a teacher and a student of one's own; see docs/extending.md."""
