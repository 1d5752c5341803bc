"""The methods that `KNNClassifier` and `KNNRegressor` share."""

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.algorithms.random import RandomState
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.groups import check_several_groups, read_group_labels
from fastneighbors.core.data.numeric_categories import read_categories_as_numbers
from fastneighbors.core.data.table import MAX_SQUARABLE, SQUARABLE_NUMBERS, InputConstraints, Schema
from fastneighbors.core.data.targets import read_weights
from fastneighbors.core.data.validation import read_additional_training_table, read_training_table
from fastneighbors.core.estimator import TableEstimator
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.locks import run_exclusively
from fastneighbors.core.serialization.archive import FilePath
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.estimators.knn.explanation import NeighborExplanation
from fastneighbors.estimators.knn.fitted_state import KNNState
from fastneighbors.estimators.knn.parameters import FitParams, resolve_fit_params
from fastneighbors.estimators.knn.row_labels import read_row_labels, serialize_row_labels
from fastneighbors.estimators.knn.serialization import deserialize_state, serialize_state
from fastneighbors.estimators.knn.streaming import Batch, add_batch, add_declared_classes
from fastneighbors.estimators.knn.training import fit_state, validate_state
from fastneighbors.estimators.knn.tuning.cross_validation import ValidationResult
from fastneighbors.estimators.knn.tuning.scoring import Scoring
from fastneighbors.estimators.knn.tuning.validation_curve import ValidationCurve
from fastneighbors.estimators.prediction import PredictionTask, VoteMixin, get_class_attributes
from fastneighbors.estimators.targets import Weights, read_training_targets
from fastneighbors.index.serialization import BACKEND_CODECS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_EXPLANATION_BYTES_PER_NEIGHBOR = 48  # Excluding its targets.
_ANY_SQUARABLE_COLUMNS = InputConstraints(MAX_SQUARABLE, allows_any_column_type=True, allows_sparse=True)


class BaseKNN(VoteMixin, TableEstimator):
    """Reads the user's arguments, and holds the `KNNState` that `training` and `streaming` return."""

    n_neighbors: int | str
    weights: Weights
    scale: str | None
    metric: str
    scoring: Scoring
    backend: BackendChoice
    recall: float | None
    n_jobs: int | None
    random_state: RandomState
    p: float | None
    categorical_features: Any

    _state: KNNState
    _codecs = BACKEND_CODECS
    _cached_attributes = ("_lazy_validation",)
    # With metadata routing, groups that are passed for a splitter reach the estimator too.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}
    __metadata_request__partial_fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = self._input_constraints.allows_any_column_type
        return tags

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, *, groups: ArrayLike | None = None
    ) -> Self:
        """Index the training rows, and choose each setting that is "auto" by leave-one-out validation.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
            Training rows. Columns may be numeric, boolean, categorical, text or dates, with missing values.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or target values.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative factor on each row's vote. A row of weight 0 is dropped.
        groups : array-like of shape (n_rows,) or None, default=None
            Label of each row's group, such as a customer id. A row is never validated on its own group, so
            the settings and the validation score are those for unseen groups. None groups only the exact
            duplicates that chance cannot explain.

        Returns
        -------
        self
            The fitted estimator.
        """
        fit_batch = partial(self._fit_first_batch, X, y, sample_weight, groups, classes=None, is_stream=False)
        run_exclusively(self, fit_batch)
        return self

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Add training rows, which may have new categories and classes.

        The first call acts like `fit`. Later calls keep the settings and the scaling, unless the rows that
        they were chosen on were uninformative: a column had at most half of its current variance, there were
        fewer than 50 rows outside the largest class, or validation was no better than a constant prediction.

        Calls from several threads run one at a time. A call that fails or is interrupted changes nothing.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
            Rows to add, with the same columns as in earlier calls.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or target values.
        classes : array-like or None, default=None
            Classes to include in `classes_` before any row has them. For several outputs, pass one list per
            output. A regressor ignores it.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative factor on each row's vote. A row of weight 0 is dropped.
        groups : array-like of shape (n_rows,) or None, default=None
            Label of each row's group, as for `fit`. Equal labels in different calls are one group. Pass it
            in every call or in none.

        Returns
        -------
        self
            The updated estimator.
        """

        def fit_batch() -> None:
            if self.__sklearn_is_fitted__():
                self._fit_later_batch(X, y, sample_weight, groups, classes)
            else:
                self._fit_first_batch(X, y, sample_weight, groups, classes, is_stream=True)

        run_exclusively(self, fit_batch)
        return self

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Find the nearest training rows to each query.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each training row that was not dropped is a query, and is excluded from its own
            neighbors.
        n_neighbors : int or None, default=None
            Number of neighbors per query. None means `n_neighbors_`.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Distances after scaling, nearest first. Returned only if `return_distance` is true.
        positions : ndarray of shape (n_queries, n_neighbors)
            Positions of the neighbors among the training rows.
        """
        self._check_fitted()
        model = self._get_snapshot()
        state = model._state
        k = state.vote_params.k if n_neighbors is None else n_neighbors
        if X is None:
            ids = state.index.ids if state.positions is None else np.argsort(state.positions)
            neighbors = state.index.find_neighbors_by_id(ids, k, self.n_jobs, k_name="n_neighbors")
        else:
            queries = state.transformer.transform_table(model._read_table(X))
            neighbors = state.index.find_neighbors(queries, k, self.n_jobs, k_name="n_neighbors")
        positions = state.get_positions(neighbors.ids)
        return (neighbors.distances, positions) if return_distance else positions

    def explain(self, X: Any) -> NeighborExplanation:
        """Return the neighbors that produce the prediction of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features)
            Rows to explain.

        Returns
        -------
        NeighborExplanation
            The predictions, and each neighbor's position, index label, distance, target and fraction of
            the vote.
        """
        model = self._get_snapshot()
        task = model._make_prediction_task(X)
        targets = task.targets
        params = task.vote_params
        bytes_per_neighbor = _EXPLANATION_BYTES_PER_NEIGHBOR + targets.n_outputs * targets.values.itemsize
        check_memory_request(
            task.n_queries * params.k * bytes_per_neighbor,
            f"Explaining {task.n_queries:,} rows by {params.k:,} neighbors each",
            "n_neighbors or the number of rows in X",
        )
        query_labels = read_row_labels(X)
        neighbors = task.find_neighbors()
        neighbor_targets = targets.gather_neighbor_targets(neighbors)
        labels = targets.decode_targets(neighbor_targets.values.reshape(targets.n_outputs, -1))
        return NeighborExplanation(
            predictions=targets.decode_targets(neighbor_targets.predict_targets(params)),
            rows=model._state.get_positions(neighbors.ids),
            distances=neighbors.distances,
            labels=labels.reshape(*neighbors.ids.shape, *labels.shape[1:]),
            shares=neighbor_targets.compute_vote_fractions(params),
            row_labels=model._state.get_row_labels(neighbors.ids),
            query_labels=np.arange(task.n_queries) if query_labels is None else query_labels,
        )

    @property
    def validation_score_(self) -> float:
        """Leave-one-out accuracy or R² with the chosen settings. NaN for one training row or group."""
        validation = self._get_validation()
        return validation.score if validation else np.nan

    @property
    def validation_curve_(self) -> ValidationCurve:
        """Leave-one-out value of `scoring` for each candidate k and weighting, at the chosen scale."""
        validation = self._get_validation()
        if validation:
            return validation.curve
        return ValidationCurve(n_neighbors=np.empty(0, int), scores={}, scoring="score")

    def plot_validation_curve(self, ax: Axes | None = None) -> Axes:
        """Plot `validation_curve_`, with a vertical line at `n_neighbors_`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.
        """
        axes = self.validation_curve_.plot(ax)
        axes.axvline(self._state.vote_params.k, color="gray", linestyle=":")
        return axes

    def save(self, path: FilePath) -> None:
        """Write the fitted model to a file that `load` reads.

        Parameters
        ----------
        path : str or path-like
            Path of the file. No extension is appended. An existing file is replaced atomically.
        """
        TableEstimator.save(self._get_snapshot(), path)

    @property
    def _input_constraints(self) -> InputConstraints:  # type: ignore[override]
        return SQUARABLE_NUMBERS if self.metric == "haversine" else _ANY_SQUARABLE_COLUMNS

    def _fit_first_batch(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        classes: ArrayLike | None,
        is_stream: bool,
    ) -> None:
        table = read_training_table(X, self._input_constraints, self.categorical_features)
        if self.categorical_features is None:
            table = read_categories_as_numbers(X, table, type(self).__name__)
        targets = read_training_targets(y, len(table), self._is_classifier, is_batch=is_stream)
        sample_weights = read_weights(sample_weight, len(table))
        group_labels = _copy_group_labels(groups, len(table))
        if group_labels is not None and not is_stream:
            check_several_groups(group_labels)
        state = fit_state(
            table,
            add_declared_classes(targets, classes),
            sample_weights,
            group_labels,
            self._resolve_params(),
            is_stream=is_stream,
            allow_provisional=is_stream,
        )
        if (row_labels := read_row_labels(X)) is not None:
            state = replace(state, row_labels=row_labels[state.get_all_positions()])
        self._set_state(state)

    def _fit_later_batch(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        classes: ArrayLike | None,
    ) -> None:
        class_name = type(self).__name__
        table = read_additional_training_table(
            X, self._input_constraints, self._schema, class_name, self.categorical_features
        )
        if self.categorical_features is None:
            table = read_categories_as_numbers(X, table, class_name, self._schema)
        targets = read_training_targets(y, len(table), self._is_classifier, is_batch=True)
        batch = Batch(
            table=table,
            targets=add_declared_classes(targets, classes),
            sample_weights=read_weights(sample_weight, len(table)),
            row_labels=read_row_labels(X, self._state.n_rows_seen),
            group_labels=_copy_group_labels(groups, len(table)),
        )
        self._set_state(add_batch(self._state, batch, self._resolve_params, self.n_jobs))

    def _resolve_params(self) -> FitParams:
        return resolve_fit_params(
            n_neighbors=self.n_neighbors,
            weights=self.weights,
            scale=self.scale,
            metric=self.metric,
            p=self.p,
            scoring=self.scoring,
            backend=self.backend,
            recall=self.recall,
            random_state=self.random_state,
            class_weight=getattr(self, "class_weight", None),
            n_jobs=self.n_jobs,
        )

    def _set_state(self, state: KNNState) -> None:
        """Replace the state and all fitted attributes in one assignment."""
        attributes = get_class_attributes(state.targets)
        if self._is_classifier:
            fractions = [output.fraction for output in state.vote_params.smoothing]
            fractions = fractions or [0.0] * state.targets.n_outputs
            attributes["smoothing_"] = fractions[0] if state.targets.is_1d else fractions
        self._set_fitted_state(
            state.schema,
            _state=state,
            n_neighbors_=state.vote_params.k,
            weights_=state.vote_params.weights,
            scale_=state.transformer.scale,
            n_samples_fit_=state.n_rows,
            **attributes,
        )

    def _get_snapshot(self) -> Self:
        """Return a view of the current state that a concurrent fit cannot change.

        A fit replaces `__dict__` in one assignment, so a reader must take all attributes from the same one.
        """
        snapshot = object.__new__(type(self))
        snapshot.__dict__ = self.__dict__
        return snapshot

    def _make_prediction_task(self, X: Any) -> PredictionTask:
        model = self._get_snapshot()
        table = model._read_table(X)
        state = model._state
        return PredictionTask(
            search_index=state.index,
            queries=state.transformer.transform_table(table),
            targets=state.targets,
            vote_params=state.vote_params,
            n_jobs=self.n_jobs,
        )

    def _get_used_columns(self) -> Array:
        return self._state.transformer.get_used_columns(self._schema.n_columns)

    def _get_validation(self) -> ValidationResult | None:
        self._check_fitted()
        return self._state.validation or self._lazy_validation

    @cached_property
    def _lazy_validation(self) -> ValidationResult | None:
        """The validation of a fit that had nothing to choose, which runs when it is first requested."""
        return validate_state(self._state, self.scoring, self.n_jobs)

    def _serialize_state(self) -> dict[str, Any]:
        return serialize_state(self._state, self.n_jobs)

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        self._set_state(deserialize_state(reader, schema, self._is_classifier, self.n_jobs))


def _copy_group_labels(groups: ArrayLike | None, n_rows: int) -> Array | None:
    """Return the labels in the form that a file holds, so that later batches match a loaded model too."""
    return None if groups is None else serialize_row_labels(read_group_labels(groups, n_rows).copy())
