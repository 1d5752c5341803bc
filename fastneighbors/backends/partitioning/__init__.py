"""Finds near pairs among all rows with dense products alone, and no search structure.

1. `points` quantizes the rows to int16.
2. `reduction` optionally projects wide points onto their principal axes, which `projection` finds.
3. `splitting` divides the points into small overlapping partitions around random leaders.
4. `nearest` finds the nearest points within each partition.

The method is that of PiPNN (arXiv 2602.21247). Distances are integers, so results do not depend on the
number of threads or on the instruction set.
"""
