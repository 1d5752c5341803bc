"""Approximate search of k-means cells."""
