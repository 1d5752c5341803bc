"""The methods that tuned classifiers and regressors have in common."""

from typing import Any, ClassVar, Self

from sklearn.base import is_classifier

from fastneighbors.core.algorithms.random import RandomState, resolve_seed
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.duplicates import resolve_groups
from fastneighbors.core.data.table import Schema
from fastneighbors.core.data.validation import check_not_empty
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.serialization.schema import deserialize_classes
from trees.estimators.base import BaseTreeModel
from trees.inspection.explanation import Explanation
from trees.tuned.serialization import deserialize_tuned_model, serialize_tuned_model
from trees.tuned.training import TunedModel, fit_tuned_forest


class BaseTunedForest(BaseTreeModel):
    """Fitting, saving and inspection of a tuned forest."""

    random_state: RandomState
    n_jobs: int | None

    _tuned_model: TunedModel
    # With metadata routing, groups that are passed for a splitter reach the forest too.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Select the hyperparameters and train the stages. If this raises, the estimator is unchanged.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Training rows: an array, a sparse matrix or a data frame.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or target values.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative weight of each row in the trees, in the validation loss and in `oob_score_`. None
            means equal weights.
        groups : array-like of shape (n_rows,) or None, default=None
            Label of each row's group, such as a customer id. Samples and folds hold whole groups, so the
            model is tuned, scored and calibrated for unseen groups. None groups only the exact duplicates
            that chance cannot explain.

        Returns
        -------
        self
            The fitted estimator.
        """
        table = self._read_training_table(X)
        check_not_empty(len(table))
        targets = self._read_targets(y, sample_weight, None, len(table))
        group_codes = resolve_groups(groups, table, targets.values, Job(self.n_jobs))
        model = fit_tuned_forest(table, targets, group_codes, resolve_seed(self.random_state), self.n_jobs)
        return self._set_tuned_model(model, targets.classes)

    @property
    def feature_importances_(self) -> Array:
        """Each column's fraction of the gain of the splits in all stages, measured on validation rows.

        Unlike `mdi_importances_`, it does not favor columns with many distinct values.

        Returns
        -------
        ndarray of shape (n_columns,)
            Non-negative values that sum to 1, or all 0 if no column has a positive gain.
        """
        self._check_fitted()
        return self._ensemble.compute_oob_importances()

    def explain(self, X: Any, *, label: Any = None) -> Explanation:
        """Explain the prediction of each row by the contribution (SHAP value) of each column.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to explain.
        label : class label, list or None, default=None
            Class whose probability is explained. None means the positive one of two classes, `classes_[1]`,
            and otherwise the predicted class. With several outputs, a list gives a class for each.

        Returns
        -------
        Explanation
            The predictions, the baseline and the contributions.
        """
        return self._build_explanation(X, show_votes=True, show_paths=False, label=label)

    def _set_tuned_model(self, model: TunedModel, classes: list[Array] | None) -> Self:
        return self._set_fitted_trees(
            model.schema,
            model.ensemble,
            classes,
            _tuned_model=model,
            _links=model.links,
            best_params_=model.params._asdict(),
            n_stages_=model.stage_count,
            oob_score_=model.score,
        )

    def _serialize_state(self) -> dict[str, Any]:
        return {"classes": self._classes, **serialize_tuned_model(self._tuned_model)}

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        classes = deserialize_classes(reader["classes"]) if is_classifier(self) else None
        self._set_tuned_model(deserialize_tuned_model(reader, schema, classes), classes)

    def _get_prediction_n_jobs(self) -> int | None:
        return self.n_jobs
