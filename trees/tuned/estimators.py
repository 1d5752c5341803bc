"""The public classes of tuned forests."""

from typing import Any

from fastneighbors.core.algorithms.random import RandomState
from fastneighbors.core.arrays import Array
from fastneighbors.core.dask_utils import map_over_dask_partitions
from trees.estimators.base import TreeClassifier, TreeRegressor
from trees.inspection.fitted_model import convert_to_predictions
from trees.prediction.predict import check_output_size, predict_means
from trees.prediction.quantiles import read_interval_quantiles, read_quantiles
from trees.tuned.base import BaseTunedForest


class TunedForestClassifier(TreeClassifier, BaseTunedForest):
    """Classification forest that tunes itself, corrects its bias and calibrates its probabilities.

    Small pilot forests select the hyperparameters by out-of-bag loss. Further forests are fitted to the
    out-of-bag residuals while they lower the loss on held-out folds, and the probabilities are calibrated on
    those folds. `X` may hold numbers, text, categories, dates and missing values, without preprocessing.

    Parameters
    ----------
    random_state : int, RandomState, Generator or None, default=None
        Seed for the folds and the sampling of rows and columns. With an int, the model is the same for any
        `n_jobs`.
    n_jobs : int or None, default=None
        Number of threads for fitting and prediction. None means every core that the process may use, -1 every
        core, and -2 all but one.
    categorical_features : "from_dtype", array-like or None, default="from_dtype"
        Names, indices or a boolean mask of the columns to treat as unordered categories, in addition to those
        with a categorical or text dtype. With None, no column is treated so: numeric categories are read as
        numbers, and other unordered categories are an error.

    Attributes
    ----------
    best_params_ : dict
        The selected `max_features`, `min_samples_leaf` and `max_samples` of the first stage.
    n_stages_ : int
        Number of forests whose sum is the model: the first, and those fitted to residuals.
    oob_score_ : float
        Accuracy of the validation rows, each predicted only by trees that were not trained on it. It is NaN
        if only one row or group has a positive weight.
    classes_ : ndarray of shape (n_classes,), or a list of them
        Class labels, with one array for each output.
    n_classes_ : int or list of int
        Number of classes of each output.
    n_features_in_ : int
        Number of training columns.
    feature_names_in_ : ndarray of shape (n_columns,)
        Names of the training columns. It is set only if they are all strings.
    n_outputs_ : int
        Number of target columns.
    is_categorical_ : ndarray of shape (n_columns,) or None
        Mask of the columns that are treated as unordered categories.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the gain on validation rows.
    expected_value_ : ndarray of shape (n_classes,), or a list of them
        Baseline of `shap_values`: the calibrated probabilities of the trees' mean vote.

    References
    ----------
    I. Ghosal and G. Hooker, "Boosting Random Forests to Reduce Bias; One-Step Boosted Forest and Its Variance
    Estimate", Journal of Computational and Graphical Statistics 30(2), 2021.

    Examples
    --------
    >>> from trees import TunedForestClassifier
    >>> X = [[float(value)] for value in range(40)]
    >>> y = ["low"] * 20 + ["high"] * 20
    >>> TunedForestClassifier(random_state=0).fit(X, y).predict([[3.0], [35.0]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        random_state: RandomState = None,
        n_jobs: int | None = None,
        *,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())

    @map_over_dask_partitions
    def predict(self, X: Any, check_input: bool = True) -> Array:
        """Predict the class with the largest calibrated probability. A tie goes to the first of `classes_`.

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
        return convert_to_predictions(self._predict_means(X), self._classes)


class TunedForestRegressor(TreeRegressor, BaseTunedForest):
    """Regression forest that tunes itself and corrects its bias.

    Small pilot forests select the hyperparameters by out-of-bag loss. Further forests are fitted to the
    out-of-bag residuals while they lower the squared error on held-out folds, and the intervals are
    calibrated on those folds. `X` may hold numbers, text, categories, dates and missing values, without
    preprocessing.

    Parameters
    ----------
    random_state : int, RandomState, Generator or None, default=None
        Seed for the folds and the sampling of rows and columns. With an int, the model is the same for any
        `n_jobs`.
    n_jobs : int or None, default=None
        Number of threads for fitting and prediction. None means every core that the process may use, -1 every
        core, and -2 all but one.
    categorical_features : "from_dtype", array-like or None, default="from_dtype"
        Names, indices or a boolean mask of the columns to treat as unordered categories, in addition to those
        with a categorical or text dtype. With None, no column is treated so: numeric categories are read as
        numbers, and other unordered categories are an error.

    Attributes
    ----------
    best_params_ : dict
        The selected `max_features`, `min_samples_leaf` and `max_samples` of the first stage.
    n_stages_ : int
        Number of forests whose sum is the model: the first, and those fitted to residuals.
    oob_score_ : float
        R² of the validation rows, each predicted only by trees that were not trained on it, and extrapolated
        to the model's number of trees. It is NaN if only one row or group has a positive weight.
    n_features_in_ : int
        Number of training columns.
    feature_names_in_ : ndarray of shape (n_columns,)
        Names of the training columns. It is set only if they are all strings.
    n_outputs_ : int
        Number of target columns.
    is_categorical_ : ndarray of shape (n_columns,) or None
        Mask of the columns that are treated as unordered categories.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the gain on validation rows.
    expected_value_ : float or ndarray of shape (n_outputs,)
        Baseline of `shap_values`.

    References
    ----------
    I. Ghosal and G. Hooker, "Boosting Random Forests to Reduce Bias; One-Step Boosted Forest and Its Variance
    Estimate", Journal of Computational and Graphical Statistics 30(2), 2021.

    Examples
    --------
    >>> from trees import TunedForestRegressor
    >>> X = [[float(value)] for value in range(40)]
    >>> y = [1.0] * 20 + [5.0] * 20
    >>> TunedForestRegressor(random_state=0).fit(X, y).predict([[3.0], [35.0]]).round().tolist()
    [1.0, 5.0]
    """

    def __init__(
        self,
        random_state: RandomState = None,
        n_jobs: int | None = None,
        *,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())

    @map_over_dask_partitions
    def predict_quantiles(self, X: Any, quantiles: Any) -> Array:
        """Predict quantiles of each row's target, calibrated on the validation rows.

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
        """
        quantiles = read_quantiles(quantiles)
        table = self._read_table(X)
        model = self._tuned_model.quantile_model
        if model is None:
            raise ValueError(
                "Quantiles are calibrated on validation rows, and this model has none, because it was fitted "
                "on a single row or group. Fit it on more rows or groups."
            )
        check_output_size(len(table), self.n_outputs_ * quantiles.size)
        means = predict_means(self._ensemble, table, self.n_jobs)
        spreads = predict_means(model.spread_trees, table, self.n_jobs)
        values = model.compute_quantiles(means, spreads, quantiles.ravel())
        output_shape = (self.n_outputs_,) if self.n_outputs_ > 1 else ()
        return values.reshape(len(values), *output_shape, *quantiles.shape)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Predict an interval for each row's target, calibrated on the validation rows.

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
        bounds = self.predict_quantiles(X, read_interval_quantiles(coverage))
        return bounds[..., 0], bounds[..., 1]
