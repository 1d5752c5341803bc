"""Projects wide points onto the fewest principal axes that keep their nearest neighbors."""

import numpy as np

from fastneighbors.backends.partitioning.nearest import Partitions, find_nearest_members
from fastneighbors.backends.partitioning.points import Points
from fastneighbors.backends.partitioning.projection import (
    AXIS_NORM,
    find_principal_axes,
    pack_axes,
    project_points,
)
from fastneighbors.core.arrays import Array, allocate_aligned, make_chunks, sample_evenly
from fastneighbors.core.parallel.pool import Job

_AXIS_COUNTS = (64, 96, 128, 192, 256, 384, 512)
_MAX_AXIS_FRACTION = 1 / 3  # of the columns
# For fewer columns or points, the fit takes about as long as it saves.
_MIN_COLUMNS = 512
_MIN_POINTS = 8192
_SAMPLE_POINTS = 2048
_SAMPLE_SHIFT = 3  # Dropping these bits keeps the norm of a column of the sample below 2**17.
_N_ITERATIONS = 2
# The fraction of a point's squared norm outside the axes that counts toward its distances. It is below 1
# because the omitted parts of neighbors are correlated.
_RESIDUAL_WEIGHT = 0.5
_VALUES_PER_TASK = 1 << 17

# Axes suffice if, in sample neighborhoods, they rank _MIN_RECALL of the first _TRUE_RANKS in _FOUND_RANKS.
_N_NEIGHBORHOODS = 16
_NEIGHBORHOOD_SIZE = 256
_TRUE_RANKS = 2
_FOUND_RANKS = 3
_MIN_RECALL = 0.92


def reduce_points(points: Points, job: Job) -> Points:
    """Return narrower points with nearly the same neighbors, or else `points`.

    Their `squared_norms` include a part of what the axes omit, so their distances are only estimates.
    """
    coordinates = points.pairs.view(np.int16)
    if coordinates.shape[1] < _MIN_COLUMNS or len(coordinates) < _MIN_POINTS:
        return points
    axis_counts = [count for count in _AXIS_COUNTS if count <= _MAX_AXIS_FRACTION * coordinates.shape[1]]
    sample = coordinates[sample_evenly(len(coordinates), _SAMPLE_POINTS)] >> _SAMPLE_SHIFT
    axes = np.rint(find_principal_axes(sample, axis_counts[-1], _N_ITERATIONS, job) * AXIS_NORM)
    panels = pack_axes(axes.astype(np.int16))

    test_points = points.select_points(_find_neighborhoods(points, job))
    neighborhoods = Partitions.from_sizes(
        np.arange(len(test_points.pairs), dtype=np.int32), np.full(_N_NEIGHBORHOODS, _NEIGHBORHOOD_SIZE)
    )
    expected = find_nearest_members(test_points, neighborhoods, _TRUE_RANKS, job)[0]
    for n_axes in axis_counts:
        leading_panels = panels[: n_axes // panels.shape[2]]
        projected = _project_onto_panels(test_points, leading_panels, job)
        found = find_nearest_members(projected, neighborhoods, _FOUND_RANKS, job)[0]
        if (expected[:, :, None] == found[:, None, :]).any(axis=2).mean() >= _MIN_RECALL:
            return _project_onto_panels(points, leading_panels, job)
    return points


def _find_neighborhoods(points: Points, job: Job) -> Array:
    """Return the nearest points to each of a few points, concatenated."""
    coordinates = points.pairs.view(np.int16)
    panels = pack_axes(coordinates[sample_evenly(len(coordinates), _N_NEIGHBORHOODS)])
    scores = np.empty((_N_NEIGHBORHOODS, len(coordinates)), np.float32)

    def score_chunk(chunk: slice) -> None:
        products = project_points(panels, coordinates[chunk])[:, :_N_NEIGHBORHOODS]
        scores[:, chunk] = points.squared_norms[chunk] / (2 * AXIS_NORM) - products.T

    job.run(score_chunk, make_chunks(len(coordinates), _VALUES_PER_TASK // coordinates.shape[1]))
    # Unlike the order of `argpartition`, this selection is the same on every CPU.
    limits = [np.partition(row, _NEIGHBORHOOD_SIZE - 1)[_NEIGHBORHOOD_SIZE - 1] for row in scores]
    return np.concatenate(
        [np.flatnonzero(row <= limit)[:_NEIGHBORHOOD_SIZE] for row, limit in zip(scores, limits, strict=True)]
    )


def _project_onto_panels(points: Points, panels: Array, job: Job) -> Points:
    coordinates = points.pairs.view(np.int16)
    n_pairs = len(panels) * panels.shape[2] // 2
    pairs = allocate_aligned((len(coordinates), n_pairs), np.int32)
    squared_norms = np.empty(len(coordinates), np.int32)

    def project_chunk(chunk: slice) -> None:
        projected = pairs[chunk].view(np.int16)
        projected[:] = project_points(panels, coordinates[chunk])
        kept = np.einsum("ij,ij->i", projected, projected, dtype=np.int32)
        squared_norms[chunk] = kept + _RESIDUAL_WEIGHT * np.maximum(points.squared_norms[chunk] - kept, 0)

    job.run(project_chunk, make_chunks(len(coordinates), _VALUES_PER_TASK // coordinates.shape[1]))
    return points._replace(pairs=pairs, squared_norms=squared_norms, n_pairs=n_pairs)
