"""Training of trees, and their collection into an ensemble."""
