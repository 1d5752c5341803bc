"""Choose the scale, k and the weighting, at a validation cost that is bounded for any number of rows.

On a large table, the scales are compared on a sample. The index of the best scale is then built on all rows,
and k and the weighting are chosen on that index.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.duplicates import find_duplicate_groups
from fastneighbors.core.data.groups import encode_groups
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.estimators.knn.outliers import clip_outliers
from fastneighbors.estimators.knn.preprocessing import FeatureTransformer, fit_transformer
from fastneighbors.estimators.knn.tuning.cross_validation import ValidationResult, evaluate_candidates
from fastneighbors.estimators.knn.tuning.groups import (
    find_validation_neighbors,
    has_several_groups,
    select_learning_rows,
)
from fastneighbors.estimators.knn.tuning.index_settings import IndexSettings
from fastneighbors.estimators.knn.tuning.nca import learn_column_weights
from fastneighbors.estimators.knn.tuning.sampling import (
    MAX_VALIDATION_ROWS,
    oversample_rare_classes,
    sample_rows,
)
from fastneighbors.estimators.knn.tuning.scoring import Scoring
from fastneighbors.estimators.targets import TrainingTargets, VoteParams, Weights
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.metrics.moments import Moments, fit_moments

_MAX_K = 1280
_K_RATIO = 1.3  # Between consecutive candidates for k.
_MIN_SAMPLE_ROWS = 3 * MAX_VALIDATION_ROWS
_MAX_SAMPLE_ROWS = 40_000
_MAX_SAMPLE_ELEMENTS = 3_000_000  # Rows times columns.
_N_FOLDS = 4  # For validating the column weights if too few rows remain beside the validation rows.
_MIN_REMAINING_FRACTION = 0.25  # Of the other rows, which must be outside the groups of the validation rows.
_MAX_TIE_FRACTION = 0.2  # With more ties at the k-th neighbor, a shuffled row order is validated too.
_SHUFFLE_STANDARD_ERRORS = 4.0  # The margin by which the shuffled order must be better.
_MAX_WHITENED_COLUMNS = 256  # With more, whitening is too slow for scale="auto".
_MIN_ROWS_PER_WHITENED_COLUMN = 5  # With fewer, the covariance estimate is too noisy.
_MAX_STD_RATIO = 10  # Columns whose standard deviations differ more are assumed to have different units.


class TuningResult(NamedTuple):
    """A scale and its index."""

    transformer: FeatureTransformer  # Applies the scale.
    dense_index: DenseIndex  # Of the transformed rows.
    validation: ValidationResult | None  # None if nothing was validated.


def make_k_candidates(n_rows: int) -> list[int]:
    """Return geometrically spaced values of k, from 1 to about twice the square root of `n_rows`."""
    max_k = max(1, min(n_rows - 1, 2 * math.isqrt(n_rows), _MAX_K))
    n_candidates = math.ceil(math.log(max_k, _K_RATIO)) + 1
    return sorted({round(k) for k in np.geomspace(1, max_k, n_candidates)})


@dataclass(frozen=True)
class Tuner:
    """Validates candidate settings on one set of training rows."""

    table: Table  # The training rows, before the transform.
    targets: TrainingTargets  # Of those rows.
    sample_weights: Array | None  # The user's weight of each row, without class weights.
    scales: tuple[str | None, ...]  # Candidate scales, in order of preference.
    k: int | None  # None if k is to be chosen.
    weightings: tuple[Weights, ...]  # Candidate weightings, in order of preference.
    scoring: Scoring  # The estimator's parameter.
    index_settings: IndexSettings  # For every index that is built.
    job: Job  # Provides the threads, and reports progress.
    groups: Array | None = None  # The group code of each row; None if the rows are independent.
    has_duplicates: bool = False  # Whether `groups` is the result of `find_duplicate_groups`.
    inverse_sampling_rates: Array | None = None  # Of each class, if rare classes are oversampled.

    def select_rows(self, rows: Array) -> Tuner:
        """Return a tuner of the rows with the indices `rows`, in that order."""
        return replace(
            self,
            table=self.table.select_rows(rows),
            targets=self.targets.select_rows(rows),
            sample_weights=None if self.sample_weights is None else self.sample_weights[rows],
            groups=None if self.groups is None else self.groups[rows],
        )

    def fit_without_validation(self) -> TuningResult:
        """Index the rows at the preferred scale."""
        moments = fit_moments(self.table, self.job)
        transformer = fit_transformer(self._order_scales(moments)[0], self.table, moments, self.job)
        return TuningResult(transformer, self._build_index(transformer), validation=None)

    def tune_settings(self) -> tuple[Tuner, TuningResult, Array | None]:
        """Choose the settings, and index the rows.

        Return the tuner of the rows in their indexed order, the result, and the permutation of the rows if
        they were shuffled.
        """
        seed = self.index_settings.seed
        sample_size = max(
            _MIN_SAMPLE_ROWS, min(_MAX_SAMPLE_ELEMENTS // self.table.n_columns, _MAX_SAMPLE_ROWS)
        )
        sample = sample_rows(len(self.table), max(sample_size, 2 * (self.k or 0)), seed)
        tuner = self
        if self.groups is None:
            groups = find_duplicate_groups(self.table, self.targets.values, self.job)
            tuner = replace(self, groups=groups, has_duplicates=groups is not None)
        if self.targets.classes and len(self.table) > MAX_VALIDATION_ROWS:
            sample, inverse_sampling_rates = oversample_rare_classes(sample, self.targets.values[0], seed)
            tuner = replace(tuner, inverse_sampling_rates=inverse_sampling_rates)
        result = tuner._tune_on_sample(sample)
        validation = result.validation
        if validation and validation.tie_fraction > _MAX_TIE_FRACTION and not tuner.has_duplicates:
            # The lowest ids win ties. If the table is sorted by target, that biases the vote.
            permutation = np.random.default_rng([seed, 1]).permutation(len(self.table))
            shuffled_tuner = tuner.select_rows(permutation)
            shuffled = shuffled_tuner._tune_on_sample(np.argsort(permutation)[sample])
            assert shuffled.validation is not None
            if shuffled.validation.is_significantly_better(validation, _SHUFFLE_STANDARD_ERRORS):
                return shuffled_tuner, shuffled, permutation
        return tuner, result, None

    def _tune_on_sample(self, sample: Array) -> TuningResult:
        """Choose the scale on the rows `sample`, and then k and the weighting on an index of all rows."""
        moments = fit_moments(self.table, self.job)
        scales = self._order_scales(moments)
        if len(sample) == len(self.table):
            return self._compare_scales(scales, moments, sample)
        can_compare = self.groups is None or has_several_groups(self.groups[sample])
        if (len(scales) == 1 and scales[0] != "relevance") or not can_compare:
            transformer = fit_transformer(scales[0], self.table, moments, self.job)
        else:
            exact_settings = self.index_settings._replace(backend="auto", recall=None)
            sample_tuner = replace(self.select_rows(sample), index_settings=exact_settings)
            transformer = sample_tuner._compare_scales(scales, moments, np.arange(len(sample))).transformer
        index = self._build_index(transformer)
        validation_rows = sample[:MAX_VALIDATION_ROWS]
        validation = self._evaluate_neighbors(self._find_neighbors(index, validation_rows), validation_rows)
        return TuningResult(transformer, index, validation)

    def _order_scales(self, moments: Moments) -> tuple[str | None, ...]:
        """Return the scales in order of preference: "standard" first if the columns differ in their units."""
        if len(self.scales) == 1:
            return self.scales
        stds = moments.stds[moments.stds > 0]
        has_similar_stds = not len(stds) or stds.max() <= _MAX_STD_RATIO * stds.min()
        if has_similar_stds and len(self.table) > 1 and self.table.schema.is_numeric():
            return self.scales
        return ("standard", *(scale for scale in self.scales if scale != "standard"))

    def _compare_scales(
        self, scales: tuple[str | None, ...], moments: Moments, permutation: Array
    ) -> TuningResult:
        """Return the best of `scales`. A later one is chosen only if it is significantly better.

        `permutation` lists all rows in random order, and starts with the validation rows.
        """
        validation_rows = permutation[:MAX_VALIDATION_ROWS]
        n_numeric_columns = np.count_nonzero(self.table.schema.count_categories() == 0)
        max_whitened_columns = min(_MAX_WHITENED_COLUMNS, len(permutation) // _MIN_ROWS_PER_WHITENED_COLUMN)
        can_whiten = 1 < n_numeric_columns <= max_whitened_columns
        best = None
        for scale in scales:
            if scale == "whiten" and best is not None and not can_whiten:
                continue
            if scale == "relevance":
                transformer, index, neighbors = self._cross_validate_relevance(moments, permutation)
            else:
                transformer = fit_transformer(scale, self.table, moments, self.job)
                index = self._build_index(transformer)
                neighbors = self._find_neighbors(index, validation_rows)
            validation = self._evaluate_neighbors(neighbors, validation_rows)
            # Without skill, the columns were selected by chance, which would hide that all are uninformative.
            is_eligible = scale != "relevance" or validation.has_skill
            if best is None or (
                is_eligible and best.validation and validation.is_significantly_better(best.validation)
            ):
                best = TuningResult(transformer, index, validation)
            self.job.advance_progress(1 / (len(scales) + 1))
        assert best is not None
        return best

    def _cross_validate_relevance(
        self, moments: Moments, permutation: Array
    ) -> tuple[FeatureTransformer, DenseIndex, Neighbors]:
        """Return the transformer and index of scale="relevance", and the neighbors of the validation rows.

        Each validation row's neighbors are found with column weights that were learned without its group.
        """
        # A few sentinel values such as 999999 would otherwise dominate a column's standard deviation.
        clipped_table = replace(self.table, parts=[clip_outliers(self.table.read_matrix(self.job))])
        moments = fit_moments(clipped_table, self.job)._replace(has_missing=moments.has_missing)

        validation_rows = permutation[:MAX_VALIDATION_ROWS]
        groups = np.arange(len(permutation)) if self.groups is None else self.groups

        def exclude_groups(held_out_rows: Array) -> Array:
            return permutation[~np.isin(groups[permutation], groups[held_out_rows])]

        remaining_rows = exclude_groups(validation_rows)
        min_remaining_rows = _MIN_REMAINING_FRACTION * (len(permutation) - len(validation_rows))
        if len(permutation) >= _MIN_SAMPLE_ROWS and len(remaining_rows) >= min_remaining_rows:
            transformer, index = self._fit_relevance(moments, remaining_rows)
            return transformer, index, self._find_neighbors(index, validation_rows)

        codes = encode_groups(groups[validation_rows])
        group_count = int(codes.max()) + 1
        folds = [
            np.flatnonzero(np.isin(codes, fold_codes))
            for fold_codes in np.array_split(np.arange(group_count), min(_N_FOLDS, group_count))
        ]
        fold_neighbors = []
        for fold in folds:
            _, index = self._fit_relevance(moments, exclude_groups(validation_rows[fold]))
            fold_neighbors.append(self._find_neighbors(index, validation_rows[fold]))
        order = np.concatenate(folds).argsort()
        neighbors = Neighbors(
            distances=np.concatenate([part.distances for part in fold_neighbors])[order],
            ids=np.concatenate([part.ids for part in fold_neighbors])[order],
        )
        transformer, index = self._fit_relevance(moments, permutation)
        return transformer, index, neighbors

    def _fit_relevance(self, moments: Moments, rows: Array) -> tuple[FeatureTransformer, DenseIndex]:
        """Learn column weights from `rows`, and index all rows with those weights."""
        if self.groups is not None:
            rows = select_learning_rows(rows, self.groups, self.has_duplicates)
        table = self.table.select_rows(rows)
        column_weights = learn_column_weights(table, self.targets.select_rows(rows), moments, self.job)
        transformer = fit_transformer("relevance", self.table, moments, self.job, column_weights)
        return transformer, self._build_index(transformer)

    def _get_k_candidates(self) -> list[int]:
        return [self.k] if self.k else make_k_candidates(len(self.table))

    def _build_index(self, transformer: FeatureTransformer) -> DenseIndex:
        return self.index_settings.build_index(transformer, self.table, self.job.n_threads)

    def _find_neighbors(self, index: DenseIndex, rows: Array) -> Neighbors:
        k = self._get_k_candidates()[-1] + 1  # The extra neighbor reveals ties at the largest k.
        return find_validation_neighbors(index, rows, k, self.groups, self.job.n_threads)

    def _evaluate_neighbors(self, neighbors: Neighbors, rows: Array) -> ValidationResult:
        """Evaluate every k and weighting on the validation rows `rows`, which have these `neighbors`."""
        class_rates = self.inverse_sampling_rates
        return evaluate_candidates(
            neighbors=neighbors,
            targets=self.targets,
            rows=rows,
            candidates=[
                VoteParams(k, weights) for weights in self.weightings for k in self._get_k_candidates()
            ],
            scoring=self.scoring,
            sample_weights=None if self.sample_weights is None else self.sample_weights[rows],
            job=self.job,
            inverse_sampling_rates=None if class_rates is None else class_rates[self.targets.values[0, rows]],
            use_smoothing=True,
        )
