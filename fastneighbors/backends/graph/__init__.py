"""Approximate search of a layered graph."""
