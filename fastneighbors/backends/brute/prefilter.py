"""The prefilter, which removes most (query, row) pairs from a long Euclidean scan by int8 lower bounds.

Testing the bounds after few axes is cheap, but lets more pairs pass. The best stages to test depend on the
data and on the queries' distance bounds, which shrink as the scan proceeds. So the scan runs in phases that
double in length. Each phase starts with a trial, which tests every stage on a few panels. The rest of the
phase uses the stages with the lowest estimated cost, or no filter.
"""

from dataclasses import dataclass

import numpy as np

from fastneighbors.backends.brute.prefilter_encoding import ProjectedRows, project_queries, project_rows
from fastneighbors.backends.brute.prefilter_kernels import allocate_filter_scratch, scan_filtered_panels
from fastneighbors.backends.brute.prefilter_projections import fit_identity_projection, fit_pca_projection
from fastneighbors.backends.brute.quantization import PANEL_ROWS, PackedRows
from fastneighbors.backends.brute.scan import WORK_PER_THRESHOLD_TEST, QuantizedScan, make_full_plan
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

# A smaller search does not amortize the projection and the trials.
_MIN_PANELS = 128
_MIN_QUERIES = 160
_MIN_WORK = 1 << 31  # In multiplications of codes.

_FIRST_PHASE_PANELS = 16  # These are not filtered, since the distance bounds are still loose.
_MIN_TRIAL_PANELS = 2
_PANELS_PER_TRIAL_PANEL = 128

# Measured costs, relative to the scan of one column of one row for one query.
_BYTE_PRODUCT_COST = 0.5 if simd.HAS_BYTE_DOT else 4
_STAGE_TEST_COST = 6
_SEPARATE_ROW_COST = 6  # For each column, and for _SEPARATE_ROW_OVERHEAD more.
_SEPARATE_ROW_OVERHEAD = 200
_PCA_COST = 80  # This is multiplied by n_columns ** 3.
_PCA_AXES_FRACTION = 2 / 3  # The typical number of principal axes, over the number of columns.
_ROWS_FOR_MAX_SPEEDUP = 1 << 20
_MAX_NARROW_COLUMNS = 128
_WIDE_ROW_SPEEDUP = 3  # A fraction of the principal axes of wider rows excludes most pairs.


def is_prefilter_worthwhile(n_panels: int, n_columns: int, n_queries: int) -> bool:
    """Return whether a search is large enough to use the prefilter."""
    work = n_panels * PANEL_ROWS * n_queries * max(n_columns, 64)
    return n_panels >= _MIN_PANELS and n_queries >= _MIN_QUERIES and work >= _MIN_WORK


def is_pca_worthwhile(n_rows: int, n_columns: int, n_queries: int) -> bool:
    """Return whether scanning for `n_queries` costs more than computing and applying the principal axes."""
    return n_rows * n_queries > _PCA_COST * n_columns**2 + n_rows * n_columns * _PCA_AXES_FRACTION


def estimate_prefilter_speedup(distance_kernel: DistanceKernel, n_rows: int, n_columns: int) -> float:
    """Return the speedup of a large batch. Distance bounds are tight for a larger part of a longer scan."""
    if not (get_traits(distance_kernel).supports_prefilter and simd.HAS_BYTE_DOT):
        return 1
    if n_columns > _MAX_NARROW_COLUMNS and n_rows >= _MIN_PANELS * PANEL_ROWS:
        return _WIDE_ROW_SPEEDUP
    return 1 + min(n_rows / _ROWS_FOR_MAX_SPEEDUP, 1)


@dataclass
class PrefilterCache:
    """A searcher's projected rows, which take at most about a byte per value. They affect only speed.

    The first large batch projects the rows on the columns. Principal axes replace those once all the large
    batches so far would have paid for them. Concurrent searches can at worst compute a projection twice.
    """

    rows: ProjectedRows | None = None
    n_queries: int = 0  # The total size of the large batches.
    has_fitted_pca: bool = False

    def prepare_rows(self, packed_rows: PackedRows, n_queries: int, job: Job) -> ProjectedRows | None:
        """Return the projected rows for a batch of `n_queries`, or None if it must not use the prefilter."""
        n_panels = len(packed_rows.words)
        n_columns = len(packed_rows.quantizer.center)
        if not is_prefilter_worthwhile(n_panels, n_columns, n_queries):
            return None
        self.n_queries += n_queries
        fits_pca = not self.has_fitted_pca and is_pca_worthwhile(
            n_panels * PANEL_ROWS, n_columns, self.n_queries
        )
        projection = fit_pca_projection(packed_rows) if fits_pca else None
        if projection is None and self.rows is None:
            projection = fit_identity_projection(packed_rows)
        if projection is not None:
            self.rows = None  # This lowers the peak memory.
            self.rows = project_rows(projection, packed_rows, job.without_progress())
        self.has_fitted_pca |= fits_pca
        return self.rows


def scan_with_prefilter(scan: QuantizedScan, rows: ProjectedRows) -> TaskGenerator:
    """Scan all pairs that the prefilter does not exclude. The yields add up to the number of queries."""
    packed_rows = scan.packed_rows
    n_panels, n_words, _ = packed_rows.words.shape
    n_queries = scan.n_queries
    queries = project_queries(rows.projection, packed_rows.quantizer.max_rounding_error, scan.block.tile)
    scratch = allocate_filter_scratch(queries, scan.block.tile)
    all_stages = np.arange(len(rows.projection.stage_stops))

    def scan_panels(stages: Array, start: int, stop: int) -> TaskGenerator:
        if not len(stages):
            plan = make_full_plan(n_queries, start, stop)
            yield from scan.execute_plan(plan, n_queries * (stop - start) / n_panels)
            return
        while start < stop:
            n_done, is_full = scan_filtered_panels(
                scan.distance_kernel,
                packed_rows,
                scan.request,
                scan.block,
                rows,
                queries,
                scratch,
                stages,
                start,
                stop,
                scan.work_per_yield,
            )
            start += n_done
            yield n_queries * n_done / n_panels
            if is_full:
                yield from scan.rerank_full_lists()

    phase_start = min(_FIRST_PHASE_PANELS, n_panels)
    yield from scan_panels(all_stages[:0], 0, phase_start)
    while phase_start < n_panels:
        phase_stop = min(2 * phase_start, n_panels)
        trial_stop = min(phase_start + _MIN_TRIAL_PANELS + phase_start // _PANELS_PER_TRIAL_PANEL, phase_stop)
        scratch.pass_counts[:] = 0
        yield from scan_panels(all_stages, phase_start, trial_stop)
        pass_rates = scratch.pass_counts / ((trial_stop - phase_start) * n_queries)
        stages = _select_stages(rows.projection.stage_stops, pass_rates, 2 * n_words)
        yield from scan_panels(stages, trial_stop, phase_stop)
        phase_start = phase_stop


def _select_stages(stage_stops: Array, pass_rates: Array, n_columns: int) -> Array:
    """Return the indices of the stages whose tests minimize the cost. It is empty if no filter is cheaper.

    `pass_rates` is `FilterScratch.pass_counts` per (query, panel) pair. This is a shortest path over the
    stages, in which a step costs its axes and one test for each query that passed the previous test.
    """
    scan_cost = n_columns + WORK_PER_THRESHOLD_TEST
    row_cost = _SEPARATE_ROW_COST * (n_columns + _SEPARATE_ROW_OVERHEAD) / PANEL_ROWS
    # For each last stage: the lowest cost of reaching it, its axes, its query pass rate, and the stages.
    paths: list[tuple[float, int, float, list[int]]] = [(0.0, 0, 1.0, [])]
    best: tuple[float, list[int]] = (scan_cost, [])
    for stage, (query_rate, row_rate) in enumerate(pass_rates.tolist()):
        n_axes = 2 * int(stage_stops[stage])
        cost, stages = min(
            (path_cost + rate * ((n_axes - path_axes) * _BYTE_PRODUCT_COST + _STAGE_TEST_COST), path_stages)
            for path_cost, path_axes, rate, path_stages in paths
        )
        stages = [*stages, stage]
        paths.append((cost, n_axes, query_rate, stages))
        int16_cost = min(query_rate * scan_cost, query_rate * WORK_PER_THRESHOLD_TEST + row_rate * row_cost)
        best = min(best, (cost + int16_cost, stages))
    return np.array(best[1], np.int64)
