"""Exact search with a KD-tree (Bentley, 1975; Friedman, Bentley and Finkel, 1977).

- `searcher`: the public `KDTree` settings, and the searcher, which orders queries and runs them on threads.
- `build_searcher`: the tree's arrays and their construction.
- `query`: the depth-first search kernel.
- `tombstones`: deletion versions for subtrees, which let a search skip regions without eligible rows.
"""
