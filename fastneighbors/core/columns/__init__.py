"""Recognition of one column's type, and its encoding as numbers."""
