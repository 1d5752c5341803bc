"""Proxy estimators, through which a scikit-learn scorer evaluates predictions that are already computed."""

from typing import Any

from sklearn.base import is_classifier
from sklearn.utils import Tags

from fastneighbors.core.arrays import Array
from fastneighbors.core.score_mixins import AccuracyScoreMixin, R2ScoreMixin
from trees.estimators.base import BaseTreeModel, compute_log_probabilities
from trees.inspection.fitted_model import convert_to_predictions
from trees.model.output_shapes import unwrap_single_output

# These estimator methods would use every tree for every row, which is wrong for out-of-bag scoring.
_FULL_ENSEMBLE_METHODS = frozenset(
    ["apply", "decision_path", "explain", "predict_interval", "predict_quantiles", "shap_values"]
)
_OOB_SCORER_MESSAGE = (
    "Out of bag, a scorer can only call predict or predict_proba on the X that it is given. "
    "Select from their results instead, or pass new rows."
)


class EstimatorProxy:
    """Returns precomputed predictions for the object `X`, and delegates everything else to `estimator`.

    `means` is the result of `predict_means` for `X`. With `is_oob`, predicting any other table raises.
    """

    def __init__(
        self, estimator: BaseTreeModel, classes: list[Array] | None, X: Any, means: list[Array], is_oob: bool
    ) -> None:
        self._estimator = estimator
        self._classes = classes
        self._X = X
        self._means = means
        self._is_oob = is_oob

    def __getattr__(self, name: str) -> Any:
        # Python's own protocols, such as copying and pickling, must apply to the proxy itself.
        if name.startswith("__") and not name.startswith("__sklearn_"):
            raise AttributeError(name)
        attribute = getattr(self._estimator, name)
        return _raise_oob_error if self._is_oob and name in _FULL_ENSEMBLE_METHODS else attribute

    def __sklearn_tags__(self) -> Tags:
        return self._estimator.__sklearn_tags__()

    def predict(self, X: Any, check_input: bool = True) -> Array:
        """Return the class labels or the values of the rows of `X`."""
        return convert_to_predictions(self._get_means(X), self._classes)

    def _get_means(self, X: Any) -> list[Array]:
        if X is self._X:
            return self._means
        if self._is_oob:
            _raise_oob_error()
        return self._estimator._predict_means(X)


class _RegressorProxy(EstimatorProxy, R2ScoreMixin):
    """Adds the regressors' `score`."""


class _ClassifierProxy(EstimatorProxy, AccuracyScoreMixin):
    """Adds the classifiers' `score` and probabilities."""

    def predict_proba(self, X: Any, check_input: bool = True) -> Any:
        """Return the class probabilities of the rows of `X`."""
        return unwrap_single_output(self._get_means(X))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the natural logarithm of `predict_proba`."""
        return compute_log_probabilities(self.predict_proba(X))


def get_proxy_class(estimator: BaseTreeModel) -> type[EstimatorProxy]:
    """Return the proxy class that has the prediction methods of `estimator`."""
    return _ClassifierProxy if is_classifier(estimator) else _RegressorProxy


def _raise_oob_error(*_args: Any, **_kwargs: Any) -> None:
    raise ValueError(_OOB_SCORER_MESSAGE)
