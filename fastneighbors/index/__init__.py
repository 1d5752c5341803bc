"""Ids, updates, filters and batching on top of the backends. `NeighborIndex` is the public class."""
