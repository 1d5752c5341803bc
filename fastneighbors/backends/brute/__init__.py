"""Exact brute-force search: a low-precision scan of all rows, then float64 distances for a few candidates.

The scan does not approximate the result. It computes proven lower and upper bounds on each distance, and
discards a row only if its lower bound exceeds the query's *distance bound*. That is the radius, or else the
k-th smallest upper bound so far. No true neighbor is discarded, and every returned distance is computed in
float64 from the original rows, as in the other backends.

Building (`Brute.build_searcher` in `searcher`):

1. Deduplicate (`common.duplicates`). Each group of identical rows gets one *slot*, and the slots are
   shuffled. A large table skips this if a sample has no duplicates, and only its panels are shuffled.
2. Quantize and pack (`packing`). Rows are centered, scaled, rounded to int16 or float32 *codes*, and stored
   in *panels* of 64 slots. A panel is stored column by column, so one vector instruction handles many rows.

Searching (`BruteSearcher.search` in `searcher`) splits the queries into *blocks*. One thread takes a block
through these steps:

1. Pilot scan, optional (`pilot_scan`). For a large k, a scan of a few panels estimates each query's k-th
   distance, which becomes its first distance bound. The query is searched again if that was too small.
2. Prefilter, optional (`prefilter` and the `prefilter_*` modules). In a long Euclidean search, even cheaper
   int8 lower bounds on more and more principal axes decide which (query, row) pairs the scan can skip.
3. Scan (`scan`). Each panel is multiplied with *tiles* of 4 queries. A row whose lower bound is within a
   query's distance bound joins its candidate list, and the row's upper bound tightens that distance bound.
4. Rerank (`common.rerank`). At the end, or when a candidate list fills up, the candidates whose lower bounds
   are still within the distance bound get exact distances.
5. Collect (`common.result_handlers`, `common.top_k`). Those distances go to the top-k buffer or the radius
   results. Ties go to the lower id.

`quantization` defines the packed layout, and the interface through which `packing` and `scan` use the
bounds. `int16_bounds` implements it for `SquaredL2` and `InnerProduct`, and `float32_bounds` for `L1OrLinf`
and `Minkowski`. docs/architecture.md lists the files to change for a new metric.

The IVF backend reuses `packing` and `scan`, with a `ScanPlan` that visits only some panels.
"""

from fastneighbors.backends.brute.float32_bounds import register_float32_bounds
from fastneighbors.backends.brute.int16_bounds import register_int16_bounds

# Python runs this before any module of the package can compile a kernel that needs the implementations.
register_int16_bounds()
register_float32_bounds()
