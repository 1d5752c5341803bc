"""Reduces maximum inner product search (MIPS) to Euclidean search, so that k-means cells can serve it.

One more column puts every row on a sphere. For a query with 0 in that column, the nearest transformed row is
the one with the largest inner product (Bachrach et al., "Speeding up the Xbox recommender system using a
Euclidean transformation for inner-product spaces", 2014).
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

_VALUES_PER_CHUNK = 1 << 20
_MAX_NORM_EXCESS = 1.1  # A slightly longer row is still assigned to a suitable cell.


class MipsTransform(NamedTuple):
    radius: float  # the largest norm of a row, or 0 for the identity transform

    def transform_rows(self, rows: Array) -> Array:
        if not self.radius:
            return rows
        rows = rows / np.float64(self.radius)
        return np.column_stack([rows, np.sqrt(np.maximum(1 - _compute_norms(rows) ** 2, 0))])

    def transform_queries(self, queries: Array) -> Array:
        """The norm of a query does not affect its neighbors, so it is put on the sphere too."""
        if not self.radius:
            return queries
        norms = _compute_norms(queries)
        return np.column_stack([queries / np.where(norms, norms, 1)[:, None], np.zeros(len(queries))])

    def covers_rows(self, rows: Array) -> bool:
        return not self.radius or _find_max_norm(rows) <= _MAX_NORM_EXCESS * self.radius


def fit_mips_transform(distance_kernel: DistanceKernel, rows: StoredRows) -> MipsTransform:
    if get_traits(distance_kernel).is_translation_invariant:
        return MipsTransform(0.0)
    return MipsTransform(_find_max_norm(rows) or 1.0)


def _compute_norms(rows: Array) -> Array:
    return np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1))


def _find_max_norm(rows: StoredRows | Array) -> float:
    chunks = make_chunks(len(rows), _VALUES_PER_CHUNK // rows.shape[1])
    return max(float(_compute_norms(rows[chunk]).max()) for chunk in chunks)
