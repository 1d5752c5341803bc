"""The named metrics. Each is a transform of the rows, followed by a distance kernel.

Cosine and haversine map rows to unit vectors, and Mahalanobis whitens them. All three then use `SquaredL2`.
docs/architecture.md says how to add a metric.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array, as_read_only
from fastneighbors.core.data.column_labels import Labels, canonicalize_labels, find_labels, match_labels
from fastneighbors.core.data.containers import as_frame
from fastneighbors.core.data.conversion import as_array
from fastneighbors.core.data.table import Table
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import check_option, is_float, is_integer, raise_invalid_parameter
from fastneighbors.metrics.distance import (
    EUCLIDEAN,
    TO_ANGLE,
    TO_COSINE,
    DistanceKernel,
    InnerProduct,
    L1OrLinf,
    Minkowski,
    SquaredL2,
)
from fastneighbors.metrics.transforms import (
    Normalization,
    RowLayout,
    RowMapping,
    RowTransforms,
    attach_transforms,
)
from fastneighbors.metrics.whitening import (
    Whitening,
    fit_whitening,
    make_covariance_whitening,
    recenter_whitening,
)

DISTANCE_KERNELS: dict[str, DistanceKernel] = {
    "euclidean": EUCLIDEAN,
    "manhattan": L1OrLinf(is_linf=False),
    "chebyshev": L1OrLinf(is_linf=True),
    "minkowski": EUCLIDEAN,  # The default p is 2. `check_metric` handles the others.
    "cosine": SquaredL2(conversion=TO_COSINE),
    "mahalanobis": EUCLIDEAN,
    "haversine": SquaredL2(conversion=TO_ANGLE),
    "inner_product": InnerProduct(),
}
METRIC_NAMES_BY_POWER = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}

# Euclidean data with only smaller values is scaled up, so that squared differences do not underflow.
_MIN_UNSCALED_MAGNITUDE = 1e-50

# Radians stay within these bounds whether longitudes run from -pi or from 0. The margin covers float32.
_MAX_LATITUDE = math.pi / 2 + 1e-6
_MAX_LONGITUDE = 2 * math.pi + 1e-6


@dataclass(frozen=True)
class Metric:
    """A metric with its fitted parameters. Create it with `fit_metric` or `make_metric`."""

    name: str  # A key of DISTANCE_KERNELS.
    distance_kernel: DistanceKernel  # It applies to transformed rows.
    whitening: Whitening | None = None  # Only for "mahalanobis".
    scale_exponent: int = 0  # Rows, and so the kernel's distances, are multiplied by 2 ** scale_exponent.
    p: float | None = None  # The Minkowski power if `name` is "minkowski", and otherwise None.

    def make_transforms(self, n_columns: int) -> RowTransforms:
        """Return the transform of rows of `n_columns`, or an empty tuple if the metric needs none."""
        if self.whitening:
            return (RowMapping(n_columns, self.whitening, self.whitening.n_columns),)
        if self.name == "cosine":
            return (Normalization(n_columns),)
        if self.name == "haversine":
            return (RowMapping(n_columns, _convert_to_cartesian, 3),)
        if self.scale_exponent:
            return (RowMapping(n_columns, functools.partial(_scale_rows, self.scale_exponent), n_columns),)
        return ()

    def has_input_rows(self, layout: RowLayout) -> bool:
        """Return whether `layout` precedes this metric's transform. That of a version 1 file follows it."""
        return bool(layout.transforms) or not self.make_transforms(layout.n_input_columns)

    def transform_table(self, table: Table) -> Table:
        """Return a view of `table` that transforms rows as they are read."""
        return attach_transforms(table, self.make_transforms(table.n_columns))


def check_metric(name: Any, p: Any) -> DistanceKernel:
    """Validate the user's `metric` and `p` parameters, and return the distance kernel."""
    check_option("metric", name, DISTANCE_KERNELS)
    if p is None:
        return DISTANCE_KERNELS[name]
    if name != "minkowski":
        raise ValueError(f"p={p!r} is for metric='minkowski', but the metric is {name!r}.")
    if not (is_float(p) or is_integer(p)) or not p > 0:
        raise_invalid_parameter("p", p, "a number above 0")
    return DISTANCE_KERNELS[METRIC_NAMES_BY_POWER[p]] if p in METRIC_NAMES_BY_POWER else Minkowski(float(p))


def make_metric(
    name: str, p: float | None = None, whitening: Whitening | None = None, scale_exponent: int = 0
) -> Metric:
    """Validate `name` and `p`, and return the metric with the given fitted parameters."""
    distance_kernel = check_metric(name, p)
    if name == "minkowski":
        p = 2.0 if p is None else float(p)
    return Metric(
        name=name, distance_kernel=distance_kernel, whitening=whitening, scale_exponent=scale_exponent, p=p
    )


def fit_metric(
    name: str, table: Table, job: Job, p: Any = None, covariance: Any = None, is_inverse: bool = False
) -> Metric:
    """Validate the metric for `table`, and fit its transform.

    `covariance` replaces the sample covariance for "mahalanobis". `is_inverse` says that it is the inverse.
    """
    distance_kernel = check_metric(name, p)
    if covariance is not None and name != "mahalanobis":
        raise ValueError(f"A covariance is for metric='mahalanobis', but the metric is {name!r}.")
    if name == "haversine" and table.n_columns != 2:
        raise ValueError(f"haversine takes 2 columns, latitude and longitude, but X has {table.n_columns}.")
    if name == "haversine" and (table.schema.names or [""])[0].lower().startswith(("lon", "lng")):
        raise ValueError(
            f"haversine takes latitude first, but the first column is {table.schema.format_column_name(0)}."
        )
    # The first row usually proves that no scaling is needed, which saves a pass over the table.
    first_row = table.read_rows(slice(0, 1))[0]
    magnitude = float(np.abs(first_row).max())
    if magnitude < _MIN_UNSCALED_MAGNITUDE:
        magnitude = table.check_values(job)
    if name == "mahalanobis" and covariance is None:
        return make_metric(name, whitening=fit_whitening(table, job))
    if name == "mahalanobis":
        matrix = _align_covariance(covariance, table.schema.labels, is_inverse)
        whitening = make_covariance_whitening(matrix, is_inverse, first_row.astype(np.float64))
        return make_metric(name, whitening=whitening)
    if distance_kernel is EUCLIDEAN and magnitude < _MIN_UNSCALED_MAGNITUDE:
        return make_metric(name, p, scale_exponent=-math.frexp(magnitude)[1])
    return make_metric(name, p)


def refit_metric(metric: Metric, table: Table, job: Job) -> Metric:
    """Fit the scale or the center of an empty index's `metric` to `table`, which holds its first rows."""
    if metric.whitening is None:
        return fit_metric(metric.name, table, job, metric.p)
    first_row = table.read_rows(slice(0, 1))[0].astype(np.float64)
    return replace(metric, whitening=recenter_whitening(metric.whitening, first_row))


def _align_covariance(covariance: Any, labels: Labels, is_inverse: bool) -> Any:
    """Return a labeled covariance with its rows and columns in the order of `labels`."""
    name = "The inverse covariance" if is_inverse else "The covariance"
    if (frame := as_frame(covariance, name)) is None:
        return covariance
    matrix = as_array(frame.to_native(), name)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        return matrix  # `make_covariance_whitening` reports the shape.
    column_labels = canonicalize_labels(frame.columns)
    if frame.implementation.is_pandas():
        # Without a labeled index, the rows are in the order of the columns.
        row_labels = canonicalize_labels(frame.to_native().index)
        if -1 not in (rows := find_labels(row_labels, column_labels)):
            matrix = matrix[rows]
    indices = match_labels(column_labels, labels, name)
    # A submatrix of a covariance is the covariance of those columns, but that does not hold for an inverse.
    if indices is None or (is_inverse and len(indices) < len(matrix)):
        return matrix
    return matrix[np.ix_(indices, indices)]


def _scale_rows(exponent: int, rows: Array) -> Array:
    return np.ldexp(rows, exponent)


def _convert_to_cartesian(rows: Array) -> Array:
    """Return the 3D unit vectors of (latitude, longitude) rows in radians."""
    out = np.empty((len(rows), 3))
    if (invalid_row := _write_cartesian_points(as_read_only(rows), out)) < 0:
        return out
    latitude, longitude = rows[invalid_row]
    prefix = "haversine takes latitude and then longitude in radians, but"
    if abs(latitude) > _MAX_LATITUDE:
        raise ValueError(
            f"{prefix} a latitude is {latitude:g}, which is past a pole. Convert degrees with numpy.radians."
        )
    raise ValueError(
        f"{prefix} a longitude is {longitude:g}, which is more than a full turn. Convert degrees with "
        "numpy.radians. If the values are radians, reduce the longitudes modulo 2 * pi."
    )


@kernel
def _write_cartesian_points(rows: Array, out: Array) -> int:
    """Convert `rows`, float64[n_rows, 2], into `out`, float64[n_rows, 3].

    Return the index of the first row whose latitude or longitude is out of range for radians, or -1.
    """
    for index in range(len(rows)):
        latitude = rows[index, 0]
        longitude = rows[index, 1]
        if abs(latitude) > _MAX_LATITUDE or abs(longitude) > _MAX_LONGITUDE:
            return index
        cos_latitude = math.cos(latitude)
        out[index, 0] = cos_latitude * math.cos(longitude)
        out[index, 1] = cos_latitude * math.sin(longitude)
        out[index, 2] = math.sin(latitude)
    return -1
