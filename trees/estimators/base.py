"""Base classes of all trees and forests: the fitted state, and prediction of classes or values.

A public estimator combines a task (`TreeClassifier` or `TreeRegressor`) with a model type
(`BaseDecisionTree` or `BaseForest`).
"""

from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED

from fastneighbors.core.arrays import Array
from fastneighbors.core.dask_utils import map_over_dask_partitions
from fastneighbors.core.data.sources import find_column_indices
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.targets import stack_outputs
from fastneighbors.core.data.validation import ANY_COLUMNS, read_training_table
from fastneighbors.core.estimator import TableEstimator
from fastneighbors.core.score_mixins import AccuracyScoreMixin, R2ScoreMixin
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.serialization.schema import deserialize_classes
from fastneighbors.core.user_warnings import warn_user
from trees.categories.recoding import get_category_encodings, recode_trees, rehash_rows
from trees.categories.stored_categories import (
    drop_unused_categories,
    read_warm_start_table,
    read_without_categories,
)
from trees.criteria import CLASSIFICATION_CRITERIA, REGRESSION_CRITERIA
from trees.data.parameters import TreeParams, resolve_tree_params
from trees.data.targets import Targets, read_classification_targets, read_regression_targets
from trees.inspection.explanation import Explanation, ExplanationOptions
from trees.inspection.fitted_model import FittedModel, convert_to_predictions
from trees.inspection.formatting import get_column_names
from trees.inspection.input_columns import capture_input_columns
from trees.inspection.labels import resolve_labels
from trees.model.ensemble import Ensemble
from trees.model.link import ProbabilityLink, apply_links
from trees.model.output_shapes import reorder_columns, shape_contributions, unwrap_single_output
from trees.prediction.decision_path import compute_decision_paths
from trees.prediction.predict import find_leaf_nodes, predict_classes, predict_means
from trees.serialization import deserialize_ensemble, serialize_ensemble


class BaseTreeModel(MultiOutputMixin, TableEstimator):
    """The fitted state and the inspection methods that trees and forests have in common."""

    categorical_features: Any
    n_outputs_: int
    max_features_: int

    _criteria: ClassVar[dict[str, Any]]  # The criterion classes of the task, by name.
    _input_constraints = ANY_COLUMNS
    _ensemble: Ensemble
    _classes: list[Array] | None  # The class labels of each output, or None for a regressor.
    _links: list[ProbabilityLink] | None = None  # For each output of a tuned classifier.
    __metadata_request__predict: ClassVar[dict[str, str]] = {"check_input": UNUSED}

    @property
    def feature_importances_(self) -> Array:
        """Feature importances. A single tree has no out-of-bag rows, so they equal `mdi_importances_`.

        Returns
        -------
        ndarray of shape (n_columns,)
            Non-negative values that sum to 1, or all 0 if the tree has no split.
        """
        return self.mdi_importances_

    @property
    def mdi_importances_(self) -> Array:
        """Mean decrease in impurity (MDI) on the training rows, by column.

        This is scikit-learn's `feature_importances_`. It is biased toward columns with many distinct values.

        Returns
        -------
        ndarray of shape (n_columns,)
            Non-negative values that sum to 1, or all 0 if there is no split.
        """
        self._check_fitted()
        return self._ensemble.compute_mdi_importances()

    @property
    def is_categorical_(self) -> Array | None:
        """Mask of the columns that are treated as unordered categories.

        Returns
        -------
        ndarray of shape (n_columns,) or None
            Boolean mask, or None if there is no such column.
        """
        self._check_fitted()
        mask = np.zeros(self._schema.n_columns, bool)
        for column, encoding in get_category_encodings(self._schema).items():
            mask[column] = not encoding.is_ordered
        return mask if mask.any() else None

    @property
    def expected_value_(self) -> Any:
        """The baseline of `shap_values`: the mean prediction over each tree's training rows.

        Returns
        -------
        float, ndarray or list of ndarray
            A float for a regressor, or an array of shape (n_outputs,) with several outputs. An array of
            shape (n_classes,) for a classifier, or a list of them with several outputs.
        """
        return shape_contributions(self._get_fitted_model().compute_expected_values(), bool(self._classes))

    def shap_values(self, X: Any) -> Any:
        """Compute exact path-dependent SHAP values (TreeSHAP).

        `expected_value_` plus the sum over a row's columns is its `predict_proba`, or a regressor's
        `predict`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to explain.

        Returns
        -------
        ndarray or list of ndarray
            Shape (n_rows, n_columns), with a last axis for classes or for a regressor's several outputs. A
            classifier with several outputs returns a list. The columns are those of `X`, in its order, and
            a column that the model ignores is 0.

        References
        ----------
        S. Lundberg et al., "From local explanations to global understanding with explainable AI for trees",
        Nature Machine Intelligence 2, 2020.
        """
        table = self._read_table(X)
        outputs = self._get_fitted_model().compute_shap_values(table)
        outputs = reorder_columns(outputs, *find_column_indices(X, self._schema))
        return shape_contributions(outputs, bool(self._classes))

    def plot_importances(self, *, top: int = 20, ax: Any = None) -> Any:
        """Draw a bar chart of the largest `feature_importances_`.

        Parameters
        ----------
        top : int, default=20
            Maximum number of columns to show.
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the chart.
        """
        from trees.inspection import plots

        importances = self.feature_importances_
        row_source = "training" if np.array_equal(importances, self.mdi_importances_) else "out-of-bag"
        axis_label = f"Fraction of the gain on {row_source} rows"
        return plots.plot_importances(get_column_names(self._schema), importances, None, axis_label, top, ax)

    def to_onnx(self) -> Any:
        """Export the model to ONNX, with float64 thresholds. This requires the extra `onnx`.

        Each labeled column is an input of shape (rows, 1), whose `doc_string` says what it takes. Text
        categories are strings, 64-bit ids are integers, and everything else is float64, with times in seconds
        and NaN for a missing value. Numbers without column labels are one input, "X".

        Returns
        -------
        onnx.ModelProto
            A model with the outputs "label" and "probabilities", or "prediction" for a regressor. With
            several outputs, a classifier has "label_0", "probabilities_0" and so on.

        Raises
        ------
        ValueError
            If ONNX cannot represent a column, or if the model exceeds protobuf's limit of 2 GiB.
        """
        from trees.export.onnx_model import export_onnx  # It imports an optional package.

        return export_onnx(self._get_fitted_model())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _get_fitted_model(self) -> FittedModel:
        """Return the fitted state as a value. This is how other subpackages read a fitted estimator."""
        self._check_fitted()
        return FittedModel(
            ensemble=self._ensemble,
            schema=self._schema,
            classes=self._classes,
            n_jobs=self._get_prediction_n_jobs(),
            read_table=copy(self)._read_table,  # The copy keeps this schema after a refit.
            links=self._links,
        )

    def _read_training_table(self, X: Any) -> Table:
        """Validate `X` and infer the encoding of each column."""
        table = read_training_table(X, self._input_constraints, self.categorical_features)
        if self.categorical_features is None:
            return read_without_categories(X, table, type(self).__name__)
        return table

    def _read_warm_start_table(self, X: Any) -> Table:
        """Read more training rows. The result's schema has the fitted categories and any new ones."""
        estimator_name = type(self).__name__
        table = read_warm_start_table(
            X, self._schema, self._ensemble, estimator_name, self.categorical_features
        )
        if self.categorical_features is None:
            return read_without_categories(X, table, estimator_name, self._schema)
        return table

    def _recode_trees(self, table: Table, targets: Targets) -> Ensemble:
        """Return the fitted trees with the category codes of `table`. The model is not modified."""
        if table.schema.encodings == self._schema.encodings:
            return self._ensemble
        ensemble = replace(self._ensemble, nodes=self._ensemble.nodes.copy())
        ensemble = recode_trees(ensemble, self._schema, table.schema)
        return rehash_rows(
            ensemble, table, targets.values, self._schema, table.schema, self._get_prediction_n_jobs()
        )

    def _get_used_columns(self) -> Array:
        return self._ensemble.used_columns

    def _read_targets(self, y: Any, sample_weight: Any, class_weight: Any, n_rows: int) -> Targets:
        """Validate and encode `y` and the weights for this task."""
        raise NotImplementedError

    def _resolve_params(self, splitter: str, table: Table, targets: Targets) -> TreeParams:
        """Validate the hyperparameters, and convert fractions to counts for `table`."""
        params = resolve_tree_params(self, splitter, self._criteria, len(table), table.schema)
        targets.check_criterion(params)
        return params

    def _set_fitted_trees(
        self, schema: Schema, ensemble: Ensemble, classes: list[Array] | None, **attributes: Any
    ) -> Self:
        """Replace the fitted state by `ensemble` and the other fitted `attributes`."""
        if classes:
            attributes["classes_"] = unwrap_single_output(classes)
            attributes["n_classes_"] = unwrap_single_output([len(labels) for labels in classes])
        self._set_fitted_state(
            schema, _ensemble=ensemble, _classes=classes, n_outputs_=len(ensemble.leaves), **attributes
        )
        return self

    def _finish_fit(
        self, schema: Schema, table: Table | None, targets: Targets, ensemble: Ensemble, **attributes: Any
    ) -> Self:
        """Store newly trained trees, with only the categories that they need.

        `table` holds the training rows. It is None after a sharded fit, which stores no row hashes.
        """
        stored_schema, ensemble = drop_unused_categories(schema, ensemble)
        if table is not None and stored_schema is not schema:
            ensemble = rehash_rows(
                ensemble, table, targets.values, schema, stored_schema, self._get_prediction_n_jobs()
            )
        return self._set_fitted_trees(stored_schema, ensemble, targets.classes, **attributes)

    def _serialize_state(self) -> dict[str, Any]:
        return {
            "classes": self._classes,
            "max_features": self.max_features_,
            **serialize_ensemble(self._ensemble),
        }

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        classes = deserialize_classes(reader["classes"]) if is_classifier(self) else None
        max_features = reader["max_features"].read_int(1, schema.n_columns)
        ensemble = deserialize_ensemble(reader, schema, classes)
        self._set_fitted_trees(schema, ensemble, classes, max_features_=max_features)

    def _get_prediction_n_jobs(self) -> int | None:
        """Return the `n_jobs` for prediction. A single tree has no such parameter, and uses every core."""
        return None

    def _predict_means(self, X: Any) -> list[Array]:
        """Return, for each output, the class probabilities or the value, averaged over the trees."""
        table = self._read_table(X)
        return apply_links(self._links, predict_means(self._ensemble, table, self._get_prediction_n_jobs()))

    def _build_explanation(
        self, X: Any, show_votes: bool, show_paths: bool, label: Any = None
    ) -> Explanation:
        table = self._read_table(X)
        table.check_dense_size()
        table_copy = table.select_rows(np.arange(len(table)))  # The caller may modify X later.
        options = ExplanationOptions(
            input_columns=capture_input_columns(X, self._schema),
            class_indices=resolve_labels(label, self._classes, self.n_outputs_),
            show_votes=show_votes,
            show_paths=show_paths,
        )
        return Explanation(self._get_fitted_model(), table_copy, range(len(table)), options)

    def _find_leaf_nodes(self, X: Any) -> Array:
        table = self._read_table(X)
        return find_leaf_nodes(self._ensemble, table, self._get_prediction_n_jobs())

    def _compute_decision_paths(self, X: Any) -> Any:
        table = self._read_table(X)
        return compute_decision_paths(self._ensemble, table, self._get_prediction_n_jobs())


class TreeClassifier(AccuracyScoreMixin, BaseTreeModel):
    """The prediction methods of classification trees and forests."""

    _criteria: ClassVar[dict[str, Any]] = CLASSIFICATION_CRITERIA
    __metadata_request__predict_proba: ClassVar[dict[str, str]] = {"check_input": UNUSED}

    def __sklearn_tags__(self) -> Tags:
        # ClassifierMixin resets classifier_tags, so BaseTreeModel cannot set them.
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @map_over_dask_partitions
    def predict(self, X: Any, check_input: bool = True) -> Array:
        """Predict the most probable class of each row. A tie goes to the first of `classes_`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict. A Dask collection gives a lazy Dask array.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn, and ignored: `X` is always validated.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            Predicted class labels.
        """
        table = self._read_table(X)
        n_jobs = self._get_prediction_n_jobs()
        return stack_outputs(predict_classes(self._ensemble, table, n_jobs, self._classes or []))

    @map_over_dask_partitions
    def predict_proba(self, X: Any, check_input: bool = True) -> Any:
        """Predict class probabilities: the class fractions in each row's leaf, averaged over the trees.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict. A Dask collection gives a lazy Dask array.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn, and ignored: `X` is always validated.

        Returns
        -------
        ndarray of shape (n_rows, n_classes), or a list of them with several outputs
            Probabilities, in the order of `classes_`.
        """
        return unwrap_single_output(self._predict_means(X))

    @map_over_dask_partitions
    def predict_log_proba(self, X: Any) -> Any:
        """Predict the natural logarithm of `predict_proba`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict. A Dask collection gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_rows, n_classes), or a list of them with several outputs
            Log probabilities, in the order of `classes_`. A probability of 0 gives `-inf`.
        """
        return compute_log_probabilities(self.predict_proba(X))

    def _read_targets(self, y: Any, sample_weight: Any, class_weight: Any, n_rows: int) -> Targets:
        return read_classification_targets(y, sample_weight, class_weight, n_rows)


class TreeRegressor(R2ScoreMixin, BaseTreeModel):
    """The prediction method of regression trees and forests."""

    _criteria: ClassVar[dict[str, Any]] = REGRESSION_CRITERIA

    @map_over_dask_partitions
    def predict(self, X: Any, check_input: bool = True) -> Array:
        """Predict the value of each row's leaf, averaged over the trees.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict. A Dask collection gives a lazy Dask array.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn, and ignored: `X` is always validated.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            Predicted values.
        """
        return convert_to_predictions(self._predict_means(X), None)

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        if isinstance(arguments.get("criterion"), str) and arguments["criterion"] == "friedman_mse":
            message = 'criterion="friedman_mse" is read as "squared_error", which chooses the same splits.'
            warn_user(message, FutureWarning)
            arguments = arguments | {"criterion": "squared_error"}
        super()._store_parameters(arguments)

    def _read_targets(self, y: Any, sample_weight: Any, class_weight: Any, n_rows: int) -> Targets:
        return read_regression_targets(y, sample_weight, n_rows)


def compute_log_probabilities(probabilities: Array | list[Array]) -> Array | list[Array]:
    """Return the logarithm of a result of `predict_proba`, without a warning for zeros."""
    with np.errstate(divide="ignore"):
        if isinstance(probabilities, list):
            return [np.log(output) for output in probabilities]
        return np.log(probabilities)
