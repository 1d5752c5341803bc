"""Base class of the regression forests, which adds quantiles and prediction intervals."""

from typing import Any

from fastneighbors.core.arrays import Array
from fastneighbors.core.dask_utils import map_over_dask_partitions
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.validation import ANY_COLUMNS, read_matching_table
from fastneighbors.core.serialization.reader import FieldReader
from trees.data.parameters import TreeParams
from trees.estimators.base import TreeRegressor
from trees.estimators.base_forest import BaseForest
from trees.estimators.noise_model import fit_quantile_model
from trees.prediction.quantiles import (
    QuantileModel,
    predict_quantiles,
    read_interval_quantiles,
    read_quantiles,
)
from trees.serialization import deserialize_quantile_model, serialize_quantile_model
from trees.training.tree_collector import TrainingResult


class BaseForestRegressor(TreeRegressor, BaseForest):
    """The quantile and interval predictions of regression forests."""

    _quantile_model: QuantileModel

    @map_over_dask_partitions
    def predict_quantiles(self, X: Any, quantiles: Any) -> Array:
        """Predict quantiles of each row's target, as a quantile regression forest.

        If the forest has out-of-bag rows, the quantiles are calibrated on them, separately for the kinds
        of rows whose noise differs. Every quantile obeys `monotonic_cst`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict. A Dask collection gives a lazy Dask array.
        quantiles : float or array-like of shape (n_quantiles,)
            Probabilities, from 0 to 1.

        Returns
        -------
        ndarray of shape (n_rows, n_quantiles) or (n_rows, n_outputs, n_quantiles)
            Predicted quantiles. If `quantiles` is a scalar, the last axis is dropped.

        References
        ----------
        N. Meinshausen, "Quantile Regression Forests", Journal of Machine Learning Research 7, 2006.
        """
        quantiles = read_quantiles(quantiles)
        table = noise_table = self._read_table(X)
        model = self._quantile_model
        if model.noise_model and model.noise_model.schema.encodings != table.schema.encodings:
            noise_table = read_matching_table(X, ANY_COLUMNS, model.noise_model.schema, type(self).__name__)
        values = predict_quantiles(self._ensemble, table, noise_table, self.n_jobs, quantiles.ravel(), model)
        output_shape = (self.n_outputs_,) if self.n_outputs_ > 1 else ()
        return values.reshape(len(values), *output_shape, *quantiles.shape)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Predict an interval for each row's target, calibrated on out-of-bag rows.

        The forest must have been fitted with `bootstrap=True`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict.
        coverage : float, default=0.9
            Fraction of new rows whose target should be inside its interval, strictly between 0 and 1.

        Returns
        -------
        lower : ndarray of shape (n_rows,) or (n_rows, n_outputs)
            The `(1 - coverage) / 2` quantile.
        upper : ndarray of shape (n_rows,) or (n_rows, n_outputs)
            The `(1 + coverage) / 2` quantile.
        """
        self._check_fitted()
        quantiles = read_interval_quantiles(coverage)
        if not self._quantile_model.calibrations:
            raise ValueError(
                "Intervals are calibrated on out-of-bag rows, and this forest has none. Fit it with "
                "bootstrap=True, or use predict_quantiles, whose coverage is then not calibrated."
            )
        bounds = self.predict_quantiles(X, quantiles)
        return bounds[..., 0], bounds[..., 1]

    def _compute_task_attributes(
        self, result: TrainingResult, params: TreeParams, table: Table
    ) -> dict[str, Any]:
        groups = result.ensemble.tree_stats[-1].sampler.groups
        return {"_quantile_model": fit_quantile_model(result.oob_scores, table, params, groups, self.n_jobs)}

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | serialize_quantile_model(self._quantile_model)

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        super()._deserialize_state(reader, schema)
        self._quantile_model = deserialize_quantile_model(reader, schema, self._ensemble)
