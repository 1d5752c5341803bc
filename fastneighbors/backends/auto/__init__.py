"""`backend="auto"`: selection of a backend from the data, and a per-batch fallback to brute force."""
