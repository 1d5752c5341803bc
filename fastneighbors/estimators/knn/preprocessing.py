"""Impute, scale and encode a table as numeric rows, between which distances are meaningful.

A numeric or ordinal column becomes one coordinate, with missing values imputed by the mean. If it had missing
values in training, it also gets a missing-value indicator. Each category of an unordered column becomes a
vector on a sphere, such that two categories have a squared distance of 2. That is the expected squared
difference between two values of a standardized column.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.common.stored_rows import estimate_narrowest_dtype
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.estimators.knn.categories import find_discarded_columns
from fastneighbors.metrics.moments import Moments
from fastneighbors.metrics.transforms import ColumnScaling
from fastneighbors.metrics.whitening import Whitening, fit_whitening

SCALES = (None, "standard", "whiten", "relevance")  # From the simplest to the most complex.

# Coordinates per categorical column. Further categories get random unit vectors, which are only
# approximately equidistant.
MAX_ONE_HOT_WIDTH = 16

# An index of fewer columns stores them scaled, since scaling each leaf slows a KD-tree by up to a fifth.
_MIN_UNSCALED_COLUMNS = 12
_MIN_STD = 1e-300  # A column with a smaller standard deviation counts as constant.


class CategoryEncoder(NamedTuple):
    """The coordinates of one unordered categorical column."""

    column: int  # Index of the input column.
    weight: float  # Multiplies `vectors`.
    has_missing: bool  # If true, missing and unseen values form one more category. Otherwise they are 0.
    vectors: Array  # float64[1 + n_categories, width]: for missing values, and then for each category.


@dataclass(frozen=True)
class FeatureTransformer:
    """Maps input rows to their numeric coordinates, missing-value indicators and category vectors."""

    scale: str | None  # One of SCALES.
    numeric_columns: Array  # Indices of the input columns that are used as numbers.
    fill_values: Array  # float64[n_numeric_columns]: replaces missing values.
    centers: Array  # float64[n_numeric_columns]: subtracted from the values.
    factors: Array  # float64[n_numeric_columns]: multiplies the centered values.
    indicator_columns: Array  # Indices of the input columns that have a missing-value indicator.
    indicator_scales: Array  # float64[n_indicator_columns]: the indicator of a missing value.
    category_encoders: tuple[CategoryEncoder, ...]  # One for each categorical column that is used.
    whitening: Whitening | None = None  # Applied to the scaled numeric columns.

    @property
    def n_output_columns(self) -> int:
        n_numeric_columns = self.whitening.n_columns if self.whitening else len(self.numeric_columns)
        n_category_columns = sum(encoder.vectors.shape[1] for encoder in self.category_encoders)
        return n_numeric_columns + len(self.indicator_columns) + n_category_columns

    @property
    def _is_scaled(self) -> bool:
        return self.scale is not None or bool((self.factors != 1).any() or self.centers.any())

    @cached_property
    def _scaling(self) -> ColumnScaling:
        return ColumnScaling(len(self.centers), np.column_stack([self.centers, self.factors]))

    def transform_table(self, table: Table, is_training: bool = False) -> Table:
        """Return a view of `table` that transforms rows as they are read.

        A training table that the transform would not change is returned as is, and so keeps its dtype.
        Where scaling is the last step, an index can detach it and store the unscaled values.
        """
        n_output_columns = self.n_output_columns
        n_numeric_columns = len(self.numeric_columns)
        # Without indicators, the training rows have no value to impute.
        is_numeric_input = is_training and n_numeric_columns == n_output_columns == table.n_columns
        if is_numeric_input and not self._is_scaled:
            return table
        ends_in_scaling = self._is_scaled and not self.whitening and n_numeric_columns == n_output_columns
        if ends_in_scaling and n_output_columns >= _MIN_UNSCALED_COLUMNS:
            numbers = (
                table if is_numeric_input else table.with_transform(self._read_numbers, n_output_columns)
            )
            # Scaling at search time pays only if the unscaled values are narrower than the scaled ones.
            if not is_training or estimate_narrowest_dtype(numbers) != np.float64:
                return numbers.with_transform(self._scaling)
        return table.with_transform(self._transform_rows, n_output_columns)

    def extend_categories(self, schema: Schema) -> FeatureTransformer:
        """Return a transformer that also has vectors for the categories that are new in `schema`."""
        if not self.category_encoders:
            return self
        category_counts = schema.count_categories()
        encoders = []
        for encoder in self.category_encoders:
            n_categories = int(category_counts[encoder.column])
            vectors = encoder.vectors
            if len(vectors) != 1 + n_categories:
                vectors = make_category_vectors(n_categories, encoder.has_missing, encoder.column, vectors)
            encoders.append(encoder._replace(vectors=vectors))
        return replace(self, category_encoders=tuple(encoders))

    def preserves_category_vectors(self, previous: FeatureTransformer) -> bool:
        """Return whether every category of `previous` has the same vector in this transformer."""
        return all(
            new.vectors is old.vectors or np.array_equal(new.vectors[: len(old.vectors)], old.vectors)
            for new, old in zip(self.category_encoders, previous.category_encoders, strict=True)
        )

    def get_used_columns(self, n_columns: int) -> Array:
        """Return bool[n_columns], true for each input column that affects a coordinate."""
        is_used = np.zeros(n_columns, bool)
        is_used[self.numeric_columns[self.factors != 0]] = True
        is_used[self.indicator_columns] = True
        is_used[[encoder.column for encoder in self.category_encoders]] = True
        return is_used

    def ignore_values(self, columns: list[int]) -> FeatureTransformer:
        """Return a transformer that uses only the missing-value indicators of the numeric `columns`."""
        return replace(self, factors=np.where(np.isin(self.numeric_columns, columns), 0.0, self.factors))

    def _read_numbers(self, rows: Array) -> Array:
        """Return the numeric columns of `rows` as float64, with missing values imputed."""
        if len(self.numeric_columns) == rows.shape[1]:
            numbers = rows.astype(np.float64)
        else:
            numbers = rows.take(self.numeric_columns, axis=1).astype(np.float64, copy=False)
        is_missing = np.isnan(numbers)
        if is_missing.any():
            np.copyto(numbers, self.fill_values, where=is_missing)
        return numbers

    def _transform_rows(self, rows: Array) -> Array:
        """Map `rows`, with category codes and NaN where missing, to float64[n_rows, n_output_columns]."""
        numbers = self._read_numbers(rows)
        if self._is_scaled:
            numbers = self._scaling(numbers)
        blocks = [self.whitening(numbers) if self.whitening else numbers]
        if len(self.indicator_columns):
            blocks.append(np.isnan(rows[:, self.indicator_columns]) * self.indicator_scales)
        for encoder in self.category_encoders:
            vector_indices = np.fmax(rows[:, encoder.column] + 1, 0).astype(np.intp)  # NaN becomes 0.
            blocks.append(encoder.weight * encoder.vectors.take(vector_indices, axis=0))
        return np.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]


def fit_transformer(
    scale: str | None, table: Table, moments: Moments, job: Job, column_weights: Array | None = None
) -> FeatureTransformer:
    """Fit a transformer to `table`, whose column statistics are `moments`.

    `column_weights` multiplies the standardized columns. A column of weight 0 is dropped.
    """
    weights = np.ones(table.n_columns) if column_weights is None else column_weights.copy()
    weights[find_discarded_columns(table.schema)] = 0
    category_counts = table.schema.count_categories()

    numeric_columns = np.flatnonzero((category_counts == 0) & (weights > 0))
    numeric_weights = weights[numeric_columns]
    means = moments.means[numeric_columns]
    stds = moments.stds[numeric_columns]
    has_missing = moments.has_missing[numeric_columns]
    # A constant column gets the factor 0, because it cannot distinguish training rows.
    factors = np.divide(numeric_weights, stds, out=np.zeros(len(numeric_columns)), where=stds >= _MIN_STD)
    # Dates and durations are always standardized, because the user did not choose their unit.
    is_scaled = (scale is not None) | table.schema.get_time_mask()[numeric_columns]

    encoders = []
    for column in np.flatnonzero((category_counts > 0) & (weights > 0)).tolist():
        column_has_missing = bool(moments.has_missing[column])
        encoders.append(
            CategoryEncoder(
                column=column,
                weight=float(weights[column]),
                has_missing=column_has_missing,
                vectors=make_category_vectors(int(category_counts[column]), column_has_missing, seed=column),
            )
        )
    transformer = FeatureTransformer(
        scale=scale,
        numeric_columns=numeric_columns,
        fill_values=means,
        centers=means * is_scaled,
        factors=np.where(is_scaled, factors, 1),
        indicator_columns=numeric_columns[has_missing],
        indicator_scales=np.where(is_scaled | (stds == 0), numeric_weights, stds)[has_missing],
        category_encoders=tuple(encoders),
    )
    if scale != "whiten" or not len(numeric_columns):
        return transformer
    numeric_transformer = replace(transformer, indicator_columns=numeric_columns[:0], category_encoders=())
    return replace(transformer, whitening=fit_whitening(numeric_transformer.transform_table(table), job))


def make_category_vectors(
    n_categories: int, has_missing: bool, seed: int, previous_vectors: Array | None = None
) -> Array:
    """Return float64[1 + n_categories, width]: the vector of a missing value, then that of each category.

    Two categories take one coordinate. More are one-hot encoded up to `MAX_ONE_HOT_WIDTH`, and the rest get
    random unit vectors. The random vectors in `previous_vectors` are preserved.
    """
    n_distinct_values = n_categories + has_missing
    if n_categories == 2 and not has_missing:
        return np.array([[0], [-1], [1]]) / np.sqrt(2)
    diagonal = 0 if has_missing else -1  # The lower diagonal leaves the first vector at the origin.
    if n_distinct_values <= MAX_ONE_HOT_WIDTH:
        return np.eye(1 + n_categories, n_distinct_values, diagonal)
    fixed_vectors = np.eye(MAX_ONE_HOT_WIDTH - diagonal, MAX_ONE_HOT_WIDTH, diagonal)
    if previous_vectors is not None and len(previous_vectors) > len(fixed_vectors):
        fixed_vectors = previous_vectors
    rng = np.random.default_rng([seed, len(fixed_vectors)])
    directions = rng.standard_normal((1 + n_categories - len(fixed_vectors), MAX_ONE_HOT_WIDTH))
    return np.vstack([fixed_vectors, directions / np.linalg.norm(directions, axis=1, keepdims=True)])
