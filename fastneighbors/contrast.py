"""A diagnostic for distance concentration: whether a row's nearest rows are much nearer than the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastneighbors.core.algorithms.random import RandomState, resolve_fixed_seed
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import SQUARABLE_NUMBERS
from fastneighbors.core.data.validation import read_training_table
from fastneighbors.core.display import TableDisplayMixin, TextTable
from fastneighbors.index.dense_index import DenseIndex

MAX_SUFFICIENT_RATIO = 0.5  # A higher `Contrast.ratio` is reported as a loss of contrast.

_MAX_SAMPLE_QUERIES = 256
_MAX_REFERENCE_ROWS = 2048
_MAX_NEAREST_ROWS = 32  # Several are needed, because the nearest rows may be duplicates of the query.


@dataclass(frozen=True, repr=False)
class Contrast(TableDisplayMixin):
    """Result of `neighbor_contrast`.

    A ratio near 0 means that rows have distinct neighbors. A ratio near 1 means that all rows are about
    equally far apart, so that nearest neighbors carry little information.

    Parameters
    ----------
    ratio : float
        Mean, over the sampled rows, of the nearest distance divided by the farthest distance.
    mean_ratio : float
        Mean, over the sampled rows, of the nearest distance divided by the mean distance.

    Attributes
    ----------
    ratio : float
        Mean ratio of the nearest to the farthest distance.
    mean_ratio : float
        Mean ratio of the nearest to the mean distance.

    Examples
    --------
    >>> from fastneighbors import neighbor_contrast
    >>> contrast = neighbor_contrast([[0.0], [1.0], [4.0], [5.0]])
    >>> round(contrast.ratio, 3)
    0.225
    """

    ratio: float
    mean_ratio: float

    def _build_tables(self) -> list[TextTable]:
        rows = [["nearest / farthest", f"{self.ratio:.3f}"], ["nearest / mean", f"{self.mean_ratio:.3f}"]]
        status = (
            "lost: rows are about equally far apart" if self.ratio > MAX_SUFFICIENT_RATIO else "sufficient"
        )
        return [TextTable(f"Neighbor contrast is {status}", (), rows, "<>")]


def neighbor_contrast(
    X: Any,
    metric: str = "euclidean",
    *,
    p: float | None = None,
    n_jobs: int | None = None,
    random_state: RandomState = None,
) -> Contrast:
    """Compare the distance from a row to its nearest neighbor with its farthest and mean distances.

    Up to 256 rows are sampled. Their nearest neighbors are found in all of `X`, ignoring duplicates. Their
    farthest and mean distances are measured on a sample of up to 2,048 rows.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_features)
        Numeric rows. At least two are required.
    metric : str, default="euclidean"
        One of "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "mahalanobis" and "haversine".
    p : float or None, default=None
        Exponent of the "minkowski" metric. None means 2.
    n_jobs : int or None, default=None
        Number of threads. None uses every core that is available to the process.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the samples. None is a fixed seed.

    Returns
    -------
    contrast : Contrast
        The mean ratios of the nearest distance to the farthest (`ratio`) and to the mean (`mean_ratio`).

    References
    ----------
    K. Beyer, J. Goldstein, R. Ramakrishnan and U. Shaft, "When Is 'Nearest Neighbor' Meaningful?",
    International Conference on Database Theory, 1999.

    Examples
    --------
    >>> import numpy as np
    >>> from fastneighbors import neighbor_contrast
    >>> rng = np.random.default_rng(0)
    >>> neighbor_contrast(rng.random((200, 2))).ratio < 0.1
    True
    >>> neighbor_contrast(rng.random((200, 100))).ratio > 0.6
    True
    """
    if metric == "inner_product":
        raise ValueError(
            "metric='inner_product' is not supported, because contrast is a ratio of nonnegative distances. "
            "Use metric='cosine'."
        )
    table = read_training_table(X, SQUARABLE_NUMBERS)
    if len(table) < 2:
        raise ValueError("neighbor_contrast needs at least 2 rows, but X has 1.")
    index = DenseIndex.from_table(table, metric, backend="brute", n_jobs=n_jobs, p=p)
    return measure_contrast(index, resolve_fixed_seed(random_state), n_jobs)


def measure_contrast(index: DenseIndex, seed: int, n_jobs: int | None) -> Contrast:
    """Return the contrast of the rows of `index`, which must hold at least two."""
    n_reference_rows = min(len(index), _MAX_REFERENCE_ROWS)
    reference_ids = np.random.default_rng(seed).choice(index.ids, n_reference_rows, replace=False)
    query_ids = reference_ids[:_MAX_SAMPLE_QUERIES]
    nearest = index.find_neighbors_by_id(query_ids, min(_MAX_NEAREST_ROWS, len(index) - 1), n_jobs)
    reference = index.find_neighbors_by_id(query_ids, n_reference_rows - 1, n_jobs, allowed=reference_ids)
    distances = np.hstack([nearest.distances, reference.distances])
    min_distances = distances.min(axis=1, where=distances > 0, initial=np.inf)  # Duplicates are ignored.
    return Contrast(
        ratio=_compute_mean_ratio(min_distances, reference.distances[:, -1]),
        mean_ratio=_compute_mean_ratio(min_distances, reference.distances.mean(axis=1)),
    )


def _compute_mean_ratio(numerators: Array, denominators: Array) -> float:
    """Return the mean of the ratios, where a denominator of 0 gives a ratio of 1."""
    ratios = np.divide(numerators, denominators, out=np.ones(len(denominators)), where=denominators > 0)
    return float(ratios.mean())
