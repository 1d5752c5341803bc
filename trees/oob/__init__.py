"""Out-of-bag predictions, scores and feature importances."""
