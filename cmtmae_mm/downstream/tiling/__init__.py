"""Learning and predicting in the tiles of a large photo."""
