"""Parts that several backends share.

- `result_handlers`: the interface through which a search reports rows, for k-nearest and radius queries.
- `top_k`: the buffer of the k nearest candidates.
- `sorting`: sorting of candidates by (distance, id).
- `stored_rows`: a searcher's copy of its rows, in their narrowest dtype.
- `rerank`: exact float64 distances for candidates that a low-precision search has selected.
- `duplicates`: detection of identical rows.
"""
