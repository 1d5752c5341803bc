"""Base class of the forests: fitting, row sampling, warm starts and access to the trees.

Every fit starts with `_validate_settings` and ends with `_store_training_result`. Between them, `_fit` trains
the trees on local threads or through a remote executor. For data that no single worker can hold,
`trees.distributed.sharded_fit` replaces only that middle part.
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier

from fastneighbors.core.algorithms.random import RandomState
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.duplicates import resolve_groups
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.validation import check_not_empty
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import check_count, check_flag
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.user_warnings import warn_user
from trees.data.parameters import TreeParams
from trees.data.targets import Targets
from trees.estimators.base import BaseTreeModel
from trees.estimators.oob_attributes import (
    OobScore,
    compute_oob_state,
    convert_to_attributes,
    get_scorer_name,
    is_oob_enabled,
)
from trees.estimators.read_only_trees import ReadOnlyTrees, raise_read_only
from trees.estimators.tree import BaseDecisionTree, DecisionTreeClassifier, DecisionTreeRegressor
from trees.inspection.explanation import Explanation
from trees.model.bootstrap import RowSampler, is_balanced_subsample, resolve_max_samples
from trees.oob.leaf_recorder import compute_oob_probabilities
from trees.serialization import OobState, deserialize_oob_state, serialize_oob_state
from trees.training.fit import RemoteExecutor, TrainingPlan, fit_ensemble
from trees.training.tree_collector import TrainingResult, check_forest_size


class ForestSettings(NamedTuple):
    """The validated parameters that apply to a forest as a whole."""

    n_trees: int  # The total, including any that a warm start keeps.
    bootstrap: bool  # Whether rows are drawn with replacement.
    is_warm_start: bool  # Whether there are fitted trees to keep.
    compute_oob: bool  # Whether to compute the out-of-bag attributes.
    scorer_name: str | None  # The scikit-learn scorer that `oob_score` names; None for accuracy or R².


class BaseForest(BaseTreeModel):
    """Fitting and inspection of a forest. A fitted forest is also a sequence of its trees."""

    n_estimators: int
    bootstrap: bool
    max_samples: float | None
    oob_score: OobScore
    warm_start: bool
    n_jobs: int | None
    verbose: int
    random_state: RandomState

    _oob_scorer_name: str | None = None  # The scorer of `oob_curve_`; None for accuracy or R².
    # A classifier with out-of-bag results has one of these two sources of `oob_decision_function_`.
    _oob_probabilities: Array | None = None
    _oob_leaf_indices: Array | None = None  # Shape (n_trees, n_rows). It is used if there are many classes.
    _splitter = "best"
    _cached_attributes = ("_estimators", "oob_decision_function_")
    # With metadata routing, groups that are passed for a splitter reach the forest too.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Train the forest. If this raises, the estimator is unchanged.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Training rows: an array, a sparse matrix or a data frame.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or target values.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative weight of each row. With `bootstrap=True`, a row is drawn with a probability
            proportional to its weight. None means equal weights.
        groups : array-like of shape (n_rows,) or None, default=None
            Label of each row's group, such as a customer id. Each tree draws whole groups, so the out-of-bag
            scores, importances and intervals describe unseen groups. None groups only the exact duplicates
            that chance cannot explain.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, groups, remote_executor=None)

    @property
    def estimator(self) -> BaseDecisionTree:
        """The template of the forest's trees.

        Returns
        -------
        DecisionTreeClassifier or DecisionTreeRegressor
            A new, unfitted tree with the forest's tree parameters.
        """
        tree_class = DecisionTreeClassifier if is_classifier(self) else DecisionTreeRegressor
        names = set(tree_class._get_param_names()) - {"splitter", "class_weight", "random_state"}
        return tree_class(splitter=self._splitter, **{name: getattr(self, name) for name in names})

    @property
    def estimator_(self) -> BaseDecisionTree:
        """The same as `estimator`, but available only after fitting.

        Returns
        -------
        DecisionTreeClassifier or DecisionTreeRegressor
            A new, unfitted tree with the forest's tree parameters.
        """
        self._check_fitted()
        return self.estimator

    @property
    def estimators_(self) -> list[BaseDecisionTree]:
        """The fitted trees, which share the forest's memory.

        Returns
        -------
        list of DecisionTreeClassifier or DecisionTreeRegressor
            A read-only list. As in scikit-learn, a classifier's trees predict indices into `classes_`.
        """
        self._check_fitted()
        return ReadOnlyTrees(self._estimators)

    @estimators_.setter
    def estimators_(self, trees: Any) -> None:
        raise_read_only()

    @estimators_.deleter
    def estimators_(self) -> None:
        raise_read_only()

    @cached_property
    def oob_decision_function_(self) -> Array:
        """A classifier's probabilities for each training row, from the trees that were not trained on it.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            Out-of-bag probabilities, with a last axis for several outputs. A row that every tree was
            trained on is NaN.
        """
        if self._oob_leaf_indices is not None:
            return compute_oob_probabilities(self._ensemble, self._oob_leaf_indices)
        if self._oob_probabilities is None:
            raise AttributeError(
                "oob_decision_function_ needs a classifier fitted with bootstrap=True and oob_score enabled."
            )
        return self._oob_probabilities

    @property
    def estimators_samples_(self) -> list[Array]:
        """The training rows of each tree. They are drawn again from the tree's seed on each access.

        Returns
        -------
        list of ndarray
            For each tree, the indices of its rows, with repeats.
        """
        self._check_fitted()
        samplers = [stats.sampler for stats in self._ensemble.tree_stats]
        if any(sampler.n_bootstrap_samples and sampler.row_hashes is None for sampler in samplers):
            raise AttributeError(
                "estimators_samples_ is not available for trees that were trained on shards of a Dask "
                "collection."
            )
        n_indices = sum(sampler.n_bootstrap_samples or sampler.n_rows for sampler in samplers)
        description = f"estimators_samples_ with {n_indices:,} row indices"
        check_memory_request(4 * n_indices, description, "n_estimators or max_samples")
        return [stats.sampler.draw_rows(stats.seed) for stats in self._ensemble.tree_stats]

    @property
    def feature_importances_(self) -> Array:
        """Each column's fraction of the gain of the splits, measured on out-of-bag rows.

        Unlike `mdi_importances_`, it does not favor columns with many distinct values. Without out-of-bag
        rows, it equals `mdi_importances_`.

        Returns
        -------
        ndarray of shape (n_columns,)
            Non-negative values that sum to 1, or all 0 if no column has a positive gain.
        """
        self._check_fitted()
        return self._ensemble.compute_oob_importances()

    def explain(self, X: Any, *, paths: bool = False, label: Any = None) -> Explanation:
        """Explain the prediction of each row by the contribution (SHAP value) of each column.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to explain.
        paths : bool, default=False
            Whether printing the result also shows each row's decision path in every tree.
        label : class label, list or None, default=None
            Class whose probability is explained. None means the positive one of two classes, `classes_[1]`,
            and otherwise the predicted class. With several outputs, a list gives a class for each.

        Returns
        -------
        Explanation
            The predictions, the baseline, the contributions and the paths.
        """
        return self._build_explanation(X, show_votes=True, show_paths=check_flag("paths", paths), label=label)

    def plot_oob_curve(self, *, ax: Any = None) -> Any:
        """Plot `oob_curve_` against the number of trees.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the curve.
        """
        from trees.inspection import plots

        self._check_fitted()
        curve = getattr(self, "oob_curve_", None)
        if curve is None:
            raise ValueError("There is no out-of-bag curve. Fit with bootstrap=True and oob_score enabled.")
        score_name = self._oob_scorer_name or ("accuracy" if self._classes else "R²")
        return plots.plot_oob_curve(curve, f"Out-of-bag {score_name}", ax)

    def to_sklearn(self) -> BaseEstimator:
        """Convert the fitted forest to scikit-learn's class, for tools that accept only that.

        Returns
        -------
        estimator
            A fitted forest of the class with the same name in `sklearn.ensemble`, with the same splits.

        Raises
        ------
        ValueError
            If a column needs an encoding (categories, dates or text), or a split needs float64.
        """
        from trees.estimators.sklearn_export import export_forest

        return export_forest(self, self.estimators_, is_extra_trees=self._splitter == "random")

    def apply(self, X: Any) -> Array:
        """Find the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to pass through the trees.

        Returns
        -------
        ndarray of shape (n_rows, n_estimators)
            Index of each leaf among the nodes of its tree's `tree_`.
        """
        return self._find_leaf_nodes(X)

    def decision_path(self, X: Any) -> tuple[Any, Array]:
        """Find the nodes on each row's path through each tree.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to pass through the trees.

        Returns
        -------
        indicator : sparse matrix of shape (n_rows, n_nodes)
            CSR indicator matrix, whose columns are the nodes of all trees.
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            Tree `i` has the columns from `n_nodes_ptr[i]` up to `n_nodes_ptr[i + 1]`.
        """
        return self._compute_decision_paths(X), self._ensemble.parent_index.starts.copy()

    def __dir__(self) -> list[str]:
        if self._oob_leaf_indices is None:
            return super().__dir__()
        # scikit-learn's `__dir__` and HTML repr read every listed attribute, which would build the array.
        shallow_copy = copy(self)
        shallow_copy._oob_leaf_indices = None
        return dir(shallow_copy)

    def __len__(self) -> int:
        self._check_fitted()
        return len(self._ensemble)

    def __bool__(self) -> bool:
        return True  # Otherwise `if model:` would call `__len__`, which raises before fitting.

    def __getitem__(self, index: int | slice) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[BaseDecisionTree]:
        return iter(self.estimators_)

    @cached_property
    def _estimators(self) -> tuple[BaseDecisionTree, ...]:
        classes = self._classes and [np.arange(len(labels), dtype=np.float64) for labels in self._classes]
        template = self.estimator
        tree_parameters = template.get_params()
        estimators = []
        for tree_index, stats in enumerate(self._ensemble.tree_stats):
            estimator = type(template)(**tree_parameters | {"random_state": stats.seed})
            ensemble = self._ensemble.select_tree(tree_index)
            estimator._set_fitted_trees(self._schema, ensemble, classes, max_features_=self.max_features_)
            estimators.append(estimator)
        return tuple(estimators)

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, remote_executor: RemoteExecutor | None
    ) -> Self:
        """Fit on in-memory data. New trees are trained by `remote_executor`, or locally if it is None."""
        settings = self._validate_settings()
        table = self._read_warm_start_table(X) if settings.is_warm_start else self._read_training_table(X)
        targets, sampler = self._read_targets_and_sampler(table, y, sample_weight, settings.bootstrap, groups)
        params = self._resolve_params(self._splitter, table, targets)

        previous_ensemble = None
        if settings.is_warm_start:
            if settings.n_trees == len(self):
                warn_user("Warm-start fitting without increasing n_estimators does not fit new trees.")
                has_score = hasattr(self, "oob_score_") and self._oob_scorer_name == settings.scorer_name
                if has_score or not settings.compute_oob:
                    return self
            self._check_warm_start(settings.n_trees, targets)
            previous_ensemble = self._recode_trees(table, targets)

        seeds = sampler.make_tree_seeds(self.random_state, settings.n_trees)
        plan = TrainingPlan(
            params=params,
            sampler=sampler,
            seeds=seeds[len(previous_ensemble or ()) :],
            earlier_trees=previous_ensemble,
            computes_oob_score=settings.compute_oob,
            scorer_name=settings.scorer_name,
            n_jobs=self.n_jobs,
            is_verbose=bool(self.verbose),
            remote_executor=remote_executor,
        )
        result = fit_ensemble(table, targets, plan)
        return self._store_training_result(result, params, table, targets)

    def _store_training_result(
        self,
        result: TrainingResult,
        params: TreeParams,
        table: Table,
        targets: Targets,
        is_holdout: bool = False,
    ) -> Self:
        """Compute the out-of-bag attributes, and replace the fitted state.

        After a sharded fit, `is_holdout` is true, and `table` and `targets` are those of the holdout rows.
        """
        oob_state = OobState()
        if result.oob_predictions:
            oob_state = compute_oob_state(result.oob_predictions, targets, self.oob_score)
        if is_holdout:  # Per-row predictions of a holdout sample would not line up with X.
            oob_state = oob_state._replace(predictions=None, probabilities=None, leaf_indices=None)
        attributes = convert_to_attributes(oob_state) | self._compute_task_attributes(result, params, table)
        training_table = None if is_holdout else table
        return self._finish_fit(
            table.schema,
            training_table,
            targets,
            result.ensemble,
            max_features_=params.max_features,
            **attributes,
        )

    def _compute_task_attributes(
        self, result: TrainingResult, params: TreeParams, table: Table
    ) -> dict[str, Any]:
        """Return the fitted attributes that only a classifier or only a regressor has."""
        return {}

    def _serialize_state(self) -> dict[str, Any]:
        oob_state = OobState(
            score=getattr(self, "oob_score_", None),
            curve=getattr(self, "oob_curve_", None),
            scorer_name=self._oob_scorer_name,
            predictions=getattr(self, "oob_prediction_", None),
            probabilities=self._oob_probabilities,
            leaf_indices=self._oob_leaf_indices,
        )
        return super()._serialize_state() | serialize_oob_state(oob_state)

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        super()._deserialize_state(reader, schema)
        self.__dict__.update(convert_to_attributes(deserialize_oob_state(reader, self._ensemble)))

    def _get_prediction_n_jobs(self) -> int | None:
        return self.n_jobs

    def _validate_settings(self) -> ForestSettings:
        bootstrap = check_flag("bootstrap", self.bootstrap)
        n_trees = check_count("n_estimators", self.n_estimators)
        check_forest_size(n_trees)
        return ForestSettings(
            n_trees=n_trees,
            bootstrap=bootstrap,
            is_warm_start=check_flag("warm_start", self.warm_start) and self.__sklearn_is_fitted__(),
            compute_oob=is_oob_enabled(self.oob_score, bootstrap),
            scorer_name=get_scorer_name(self.oob_score, is_classifier(self)),
        )

    def _read_targets_and_sampler(
        self, table: Table, y: Any, sample_weight: Any, bootstrap: bool, groups: Any = None
    ) -> tuple[Targets, RowSampler]:
        """Validate `y`, the weights and the groups, and decide how each tree's rows are drawn."""
        class_weight = getattr(self, "class_weight", None)
        is_rebalanced = is_balanced_subsample(class_weight)
        if is_rebalanced:
            class_weight = None if bootstrap else "balanced"
        n_rows = len(table)
        check_not_empty(n_rows)
        targets = self._read_targets(y, sample_weight, class_weight, n_rows)
        n_bootstrap_samples = resolve_max_samples(self.max_samples, n_rows, targets.weights, bootstrap)
        group_codes = None
        # Without a bootstrap, only the target encodings use the groups.
        if groups is not None or bootstrap or table.schema.count_categories().any():
            group_codes = resolve_groups(groups, table, targets.values, Job(self.n_jobs))
        sampler = RowSampler(
            n_rows=n_rows,
            n_bootstrap_samples=n_bootstrap_samples,
            weights=targets.weights,
            is_rebalanced=is_rebalanced,
            groups=group_codes,
        )
        return targets, sampler.with_required_holdout()

    def _check_warm_start(self, n_trees: int, targets: Targets) -> None:
        """Raise unless the fitted forest can be extended to `n_trees` trees with these `targets`."""
        if n_trees < len(self):
            raise ValueError(
                f"With warm_start, n_estimators={n_trees} must be at least the {len(self)} fitted trees."
            )
        fitted_classes = [labels.tolist() for labels in self._classes or ()]
        new_classes = [labels.tolist() for labels in targets.classes or ()]
        if fitted_classes != new_classes or len(targets.values) != self.n_outputs_:
            raise ValueError("With warm_start, y must have the same outputs and classes as in the first fit.")
