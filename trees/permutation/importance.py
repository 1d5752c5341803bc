"""Permutation importance: the decrease in a model's score when the values of some columns are permuted.

For this package's models, `trees.permutation.predictor` updates only the predictions that a permutation
changes, and can score a forest out of bag. Any other estimator predicts each permuted table in full.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastneighbors.core.algorithms.random import RandomState, resolve_seed
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.column_labels import has_default_labels, resolve_columns
from fastneighbors.core.data.sources import find_column_indices
from fastneighbors.core.data.table import Schema
from fastneighbors.core.data.targets import read_weights
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import check_count, raise_invalid_parameter
from fastneighbors.core.scoring import compute_default_score
from trees.data.source import DenseSource
from trees.data.targets import read_known_targets
from trees.estimators.base import BaseTreeModel
from trees.inspection.fitted_model import FittedModel
from trees.inspection.formatting import get_column_names
from trees.model.link import apply_links
from trees.permutation.native_table import NativeTable, take_rows
from trees.permutation.oob_matching import compute_oob_mask, find_scored_rows
from trees.permutation.predictor import UNPERMUTED, PermutedPredictor
from trees.permutation.proxy import get_proxy_class
from trees.permutation.result import PermutationImportance

_PROBABILITY_DECIMALS = 12


def permutation_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    scoring: Any = None,
    n_repeats: int = 5,
    oob: bool | str = "auto",
    sample_weight: Any = None,
    n_jobs: int | None = None,
    random_state: RandomState = None,
) -> PermutationImportance:
    """Measure how much a fitted model's score decreases when each column is randomly permuted.

    Parameters
    ----------
    model : estimator
        A fitted tree or forest of this package, or any other fitted estimator. Other estimators are slower,
        since they predict every permuted table in full.
    X : table of shape (n_rows, n_columns)
        Rows to score.
    y : array-like of shape (n_rows,) or (n_rows, n_outputs)
        True labels or values.
    groups : list of lists, dict of lists or None, default=None
        Sets of columns, by name or index, to permute together. The keys of a dict name the groups. None
        permutes each column alone.
    scoring : str, callable or None, default=None
        The name of a scikit-learn scorer, or a function of `(model, X, y)`. None means the model's `score`.
        For this package's models, the function receives a proxy of the model, which returns the predictions
        that were already computed for that `X`.
    n_repeats : int, default=5
        Number of permutations of each column or group.
    oob : "auto" or bool, default="auto"
        Whether to score each of a forest's training rows only with the trees that were not trained on it.
        "auto" does so if `X` and `y` hold only training rows, or all of them, in any order.
    sample_weight : array-like of shape (n_rows,) or None, default=None
        Non-negative weight of each row in the score.
    n_jobs : int or None, default=None
        Number of threads for this package's models. None means the model's `n_jobs`.
    random_state : int, RandomState, Generator or None, default=None
        Seed for the permutations.

    Returns
    -------
    PermutationImportance
        The decrease in score for each column or group, in each repeat.

    References
    ----------
    L. Breiman, "Random Forests", Machine Learning 45(1), 2001.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor, permutation_importance
    >>> X = [[row, 0] for row in range(20)]
    >>> y = list(range(20))
    >>> result = permutation_importance(DecisionTreeRegressor().fit(X, y), X, y, random_state=0)
    >>> (result.importances_mean > 0).tolist()
    [True, False]
    """
    check_count("n_repeats", n_repeats)
    if not (isinstance(oob, bool | np.bool_) or (isinstance(oob, str) and oob == "auto")):
        raise_invalid_parameter("oob", oob, "'auto', True or False")
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise_invalid_parameter(
            "scoring", scoring, "None, the name of a scorer or a function of (model, X, y)"
        )
    # The neighbor estimators have a schema too, and accept the same containers as trees do.
    native_table = NativeTable(X, getattr(model, "_schema", None))
    description = f"{n_repeats:,} permutations of {len(native_table):,} rows"
    check_memory_request(8 * int(n_repeats) * len(native_table), description, "n_repeats")
    request = _ImportanceRequest(
        native_table=native_table,
        y=y,
        groups=groups,
        scoring=scoring,
        weights=read_weights(sample_weight, len(native_table)),
        n_repeats=n_repeats,
        seed=resolve_seed(random_state),
    )
    if isinstance(model, BaseTreeModel):
        return _compute_tree_importances(model, request, oob, n_jobs)
    if oob != "auto" and oob:
        raise ValueError(f"oob=True needs one of this package's forests, not a {type(model).__name__}.")
    return _compute_generic_importances(model, request)


@dataclass(frozen=True)
class _ImportanceRequest:
    """The arguments of one call to `permutation_importance`."""

    native_table: NativeTable  # X, in the user's container type.
    y: Any  # As it was passed.
    groups: Any  # As it was passed.
    scoring: Any  # None, a scorer's name or a function.
    weights: Array | None  # The validated `sample_weight`.
    n_repeats: int  # The number of permutations.
    seed: int  # The resolved `random_state`.

    def draw_permutations(self) -> Array:
        """Return uint32[n_repeats, n_rows]. Columns share them, which reduces the variance of differences."""
        rng = np.random.default_rng(self.seed)
        n_rows = len(self.native_table)
        return np.array([rng.permutation(n_rows).astype(np.uint32) for _ in range(self.n_repeats)])

    def bind_scorer(self, estimator: Any, scored_rows: Array | None = None) -> Callable[[Any, Any], float]:
        """Return `score(estimator, X)`, for an `X` that has only the `scored_rows`. None means all rows."""
        from sklearn.metrics import check_scoring  # It is slow to import.

        scorer = check_scoring(estimator, self.scoring)
        y = self.y
        weights = self.weights
        if scored_rows is not None:
            y = take_rows(y, scored_rows)
            weights = None if weights is None else weights[scored_rows]
        scorer_options = {} if weights is None else {"sample_weight": weights}
        return lambda estimator, X: float(scorer(estimator, X, y, **scorer_options))


class _PredictionScorer:
    """Scores precomputed predictions of a tree or a forest, as the request's `scoring` would."""

    def __init__(
        self,
        estimator: BaseTreeModel,
        model: FittedModel,
        request: _ImportanceRequest,
        y_true: Array,
        oob_mask: Array | None,
    ) -> None:
        self._estimator = copy(estimator)  # A scorer must not be able to modify the user's model.
        self._model = model
        self._request = request
        self._is_oob = oob_mask is not None
        self._scored_rows = None if oob_mask is None else find_scored_rows(oob_mask, y_true.shape[1])
        self._row_selector = slice(None) if self._scored_rows is None else self._scored_rows
        self._y_true = y_true[:, self._row_selector]
        self._scorer = request.bind_scorer(estimator, self._scored_rows)
        self._proxy_class = get_proxy_class(estimator)

    def compute_score(
        self, means: list[Array], columns: Array | None = None, permutation: Array | None = None
    ) -> float:
        """Score `means`, the predictions after applying `permutation` to `columns`, or to none."""
        request = self._request
        is_classifier = self._model.is_classifier
        means = [output[self._row_selector] for output in means]
        if self._model.links:
            means = apply_links(self._model.links, means)
        elif is_classifier:  # The probabilities are sums of changes, whose rounding must not break a tie.
            means = [np.abs(probabilities.round(_PROBABILITY_DECIMALS)) for probabilities in means]
        if request.scoring is None and request.weights is None:
            y_pred = [output.argmax(axis=1) if is_classifier else output[:, 0] for output in means]
            return compute_default_score(self._y_true, y_pred, is_classifier)

        X = request.native_table.data
        if callable(request.scoring):  # Other scorers only pass X to the proxy, and never read it.
            if columns is not None and permutation is not None:
                X = request.native_table.permute_columns(columns, permutation)
            if self._scored_rows is not None:
                X = take_rows(X, self._scored_rows)
        proxy = self._proxy_class(self._estimator, self._model.classes, X, means, self._is_oob)
        return self._scorer(proxy, X)


def _compute_generic_importances(estimator: Any, request: _ImportanceRequest) -> PermutationImportance:
    """Call the scorer with the estimator itself, on a permuted copy of X for each group and repeat."""
    native_table = request.native_table
    compute_score = request.bind_scorer(estimator)
    permutations = request.draw_permutations()
    names, groups = _resolve_groups(request.groups, native_table.schema)
    baseline_score = compute_score(estimator, native_table.data)
    scores = [
        [
            compute_score(estimator, native_table.permute_columns(columns, permutation))
            for permutation in permutations
        ]
        for columns in groups
    ]
    return PermutationImportance(
        names=names, importances=baseline_score - np.array(scores), baseline_score=baseline_score, oob=False
    )


def _compute_tree_importances(
    estimator: BaseTreeModel, request: _ImportanceRequest, oob: bool | str, n_jobs: int | None
) -> PermutationImportance:
    """Score the incremental predictions of `PermutedPredictor`."""
    model = estimator._get_fitted_model()
    ensemble = model.ensemble
    table = model.read_table(request.native_table.data)
    y_true = read_known_targets(request.y, model.classes, model.n_outputs, len(table))
    names, input_groups, model_groups = _resolve_model_groups(request, table.schema)
    permutations = request.draw_permutations()

    n_predicted_values = len(table) * sum(leaves.width for leaves in ensemble.leaves)
    check_memory_request(  # The baseline, its changes and their sum are in memory together.
        3 * 8 * n_predicted_values,
        f"Permuting {n_predicted_values:,} predicted values",
        "the number of rows of X",
    )
    n_traversals = len(table) * len(ensemble) * len(names) * len(permutations)
    with Job(model.n_jobs if n_jobs is None else n_jobs, "Shuffling columns", n_traversals) as job:
        source = DenseSource(table, job, needs_matrix=True)
        assert source.matrix is not None
        oob_mask = compute_oob_mask(ensemble, source.hash_rows(y_true, job)) if oob else None
        if oob_mask is None and oob != "auto" and oob:
            raise ValueError(
                "oob=True needs a forest fitted with bootstrap=True, and X and y that hold only its "
                "training rows or all of them. Use oob=False for new rows."
            )
        scorer = _PredictionScorer(estimator, model, request, y_true, oob_mask)
        predictor = PermutedPredictor(ensemble, source.matrix, oob_mask, job)
        baseline_score = np.nan
        scores = np.empty((len(names), len(permutations)))
        for group, repeat, means in predictor.iterate_predictions(model_groups, permutations):
            if group == UNPERMUTED:
                baseline_score = scorer.compute_score(means)
            else:
                scores[group, repeat] = scorer.compute_score(means, input_groups[group], permutations[repeat])
    return PermutationImportance(
        names=names,
        importances=baseline_score - scores,
        baseline_score=baseline_score,
        oob=oob_mask is not None,
    )


def _resolve_model_groups(
    request: _ImportanceRequest, model_schema: Schema
) -> tuple[list[str], list[Array], list[Array]]:
    """Return each group's name, its column indices in X, and its column indices in the model.

    Results follow the order of the columns in X, as scikit-learn's do. A column that the model does not
    have is dropped from the model's indices, so its importance is 0.
    """
    input_schema = request.native_table.schema
    input_indices, n_input_columns = find_column_indices(request.native_table.data, model_schema)
    model_indices = np.full(n_input_columns, -1)
    model_indices[input_indices] = np.arange(len(input_indices))
    is_unlabeled = not input_schema.labels or (has_default_labels(input_schema.labels) and model_schema.names)
    names, input_groups = _resolve_groups(request.groups, model_schema if is_unlabeled else input_schema)
    model_groups = [model_indices[columns][model_indices[columns] >= 0] for columns in input_groups]
    return names, input_groups, model_groups


def _resolve_groups(groups: Any, schema: Schema) -> tuple[list[str], list[Array]]:
    """Validate the `groups` parameter, and return each group's name and its sorted column indices."""
    column_names = get_column_names(schema)
    if groups is None:
        return column_names, list(np.arange(len(column_names))[:, None])
    if not isinstance(groups, Mapping | list | tuple | np.ndarray) or not len(groups):
        raise_invalid_parameter("groups", groups, "None, a list of lists of columns, or a dict of them")

    index_by_name = {name: index for index, name in enumerate(column_names)}
    named_groups = groups.items() if isinstance(groups, Mapping) else ((None, group) for group in groups)
    group_names = []
    group_columns = []
    for group_name, group in named_groups:
        is_label = isinstance(group, tuple | frozenset) and group in schema.labels
        columns = [group] if isinstance(group, str) or not np.iterable(group) or is_label else list(group)
        if not columns:
            raise ValueError("groups holds an empty group. List at least one column in each group.")
        if not schema.names:  # Accept the names that results give such columns: "x0", "x1" and so on.
            columns = [
                index_by_name.get(column, column) if isinstance(column, str) else column for column in columns
            ]
        indices = resolve_columns(columns, schema.labels, schema.n_columns, "groups")
        if group_name is None:
            group_name = " + ".join(column_names[index] for index in indices)
        group_names.append(str(group_name))
        group_columns.append(np.unique(indices))
    return group_names, group_columns
