"""The data structures of fitted trees."""
