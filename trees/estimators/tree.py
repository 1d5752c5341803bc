"""The public decision trees."""

from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import UNUSED

from fastneighbors.core.algorithms.random import RandomState, resolve_seed
from fastneighbors.core.arrays import Array
from fastneighbors.core.parameters import check_flag
from trees.estimators.base import BaseTreeModel, TreeClassifier, TreeRegressor
from trees.inspection.explanation import Explanation
from trees.inspection.labels import resolve_labels
from trees.inspection.rules import RuleExtractor, RuleList
from trees.inspection.tree_view import TreeView
from trees.model.bootstrap import RowSampler
from trees.model.topology import LEAF
from trees.training.fit import TrainingPlan, fit_ensemble
from trees.training.pruning import compute_pruning_path


class BaseDecisionTree(BaseTreeModel):
    """Fitting and inspection of a single tree."""

    splitter: str
    random_state: RandomState

    _cached_attributes = ("tree_",)
    __metadata_request__fit: ClassVar[dict[str, str]] = {"check_input": UNUSED}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Train the tree. If this raises, the estimator is unchanged.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Training rows: an array, a sparse matrix or a data frame.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or target values.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative weight of each row. None means equal weights.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn, and ignored: the input is always validated.

        Returns
        -------
        self
            The fitted estimator.
        """
        table = self._read_training_table(X)
        targets = self._read_targets(y, sample_weight, getattr(self, "class_weight", None), len(table))
        params = self._resolve_params(self.splitter, table, targets)
        plan = TrainingPlan(
            params=params,
            sampler=RowSampler(len(table), weights=targets.weights),
            seeds=[resolve_seed(self.random_state)],
        )
        ensemble = fit_ensemble(table, targets, plan).ensemble
        return self._finish_fit(table.schema, table, targets, ensemble, max_features_=params.max_features)

    @cached_property
    def tree_(self) -> TreeView:
        """The nodes of the tree, in the layout of scikit-learn's `tree_`.

        Returns
        -------
        TreeView
            A read-only view, which is built on first use.
        """
        return TreeView(self._get_fitted_model())

    def get_depth(self) -> int:
        """Return the depth of the tree.

        Returns
        -------
        int
            Maximum number of splits between the root and a leaf.
        """
        self._check_fitted()
        return self._ensemble.max_depth

    def get_n_leaves(self) -> int:
        """Return the number of leaves.

        Returns
        -------
        int
            One more than the number of splits.
        """
        self._check_fitted()
        return len(self._ensemble.nodes)

    def apply(self, X: Any, check_input: bool = True) -> Array:
        """Find the leaf that each row reaches.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to pass through the tree.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn, and ignored: `X` is always validated.

        Returns
        -------
        ndarray of shape (n_rows,)
            Index of each row's leaf among the nodes of `tree_`.
        """
        return self._find_leaf_nodes(X)[:, 0]

    def decision_path(self, X: Any, check_input: bool = True) -> Any:
        """Find the nodes on each row's path from the root to its leaf.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to pass through the tree.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn, and ignored: `X` is always validated.

        Returns
        -------
        sparse matrix of shape (n_rows, n_nodes)
            CSR indicator matrix, whose columns are the nodes of `tree_`.
        """
        return self._compute_decision_paths(X)

    def explain(self, X: Any, *, label: Any = None) -> Explanation:
        """Explain the prediction of each row by the conditions on its decision path.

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
            Prints each row's path and leaf, and also provides the SHAP values.
        """
        return self._build_explanation(X, show_votes=False, show_paths=True, label=label)

    def rules(self, *, simplify: bool = True, label: Any = None) -> RuleList:
        """Convert the tree to if-then rules, one for each leaf.

        Parameters
        ----------
        simplify : bool, default=True
            Whether a subtree whose leaves all predict the same becomes a single rule. Leaves stay apart
            if their probabilities differ by over 0.05 or, as for a rare class, by a factor of over 1.5.
        label : class label, list or None, default=None
            Class whose probability is reported. None means the positive one of two classes, `classes_[1]`,
            and otherwise the predicted class. With several outputs, a list gives a class for each.

        Returns
        -------
        RuleList
            The rules, from the leftmost leaf to the rightmost. Every row satisfies exactly one.
        """
        return self._create_extractor(label).extract_rules(check_flag("simplify", simplify))

    def plot(self, *, max_depth: int | None = 3, label: Any = None, ax: Any = None) -> Any:
        """Draw the top of the tree.

        Parameters
        ----------
        max_depth : int or None, default=3
            Depth of the deepest nodes to draw. None draws all. At most 512 nodes can be drawn.
        label : class label, list or None, default=None
            Class whose probability is shown. None means the positive one of two classes, `classes_[1]`,
            and otherwise the predicted class. With several outputs, a list gives a class for each.
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the diagram.
        """
        from trees.inspection import plots

        return plots.plot_tree(self._create_extractor(label), max_depth, ax)

    def to_sklearn(self) -> BaseEstimator:
        """Convert the fitted tree to scikit-learn's class, for tools that accept only that.

        Returns
        -------
        sklearn.tree.DecisionTreeClassifier or sklearn.tree.DecisionTreeRegressor
            A fitted tree with the same splits and predictions.

        Raises
        ------
        ValueError
            If a column needs an encoding (categories, dates or text), or a split needs float64.
        """
        from trees.estimators.sklearn_export import export_tree

        return export_tree(self)

    def cost_complexity_pruning_path(self, X: Any, y: Any, sample_weight: Any = None) -> Bunch:
        """Compute the values of `ccp_alpha` at which minimal cost-complexity pruning removes a subtree.

        An unpruned clone is fitted, so this estimator is unchanged.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Training rows.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or target values.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative weight of each row. None means equal weights.

        Returns
        -------
        sklearn.utils.Bunch
            `ccp_alphas` has the values in increasing order, starting with 0. `impurities` has the total
            weighted impurity of the leaves at each of them.
        """
        tree: TreeView = clone(self).set_params(ccp_alpha=0.0).fit(X, y, sample_weight).tree_
        total_weight = tree.weighted_n_node_samples[0]
        weight_fractions = tree.weighted_n_node_samples / total_weight
        alphas, impurity_increases = compute_pruning_path(
            tree.children_left, tree.children_right, tree.gain / total_weight
        )
        unpruned_impurity = (weight_fractions * tree.impurity)[tree.children_left == LEAF].sum()
        impurities = np.cumsum(np.r_[unpruned_impurity, impurity_increases])
        return Bunch(ccp_alphas=np.r_[0.0, alphas], impurities=impurities)

    def _create_extractor(self, label: Any) -> RuleExtractor:
        model = self._get_fitted_model()
        return RuleExtractor(model, resolve_labels(label, model.classes, model.n_outputs))


class DecisionTreeClassifier(TreeClassifier, BaseDecisionTree):
    """Decision tree for classification (CART), with exact splits.

    `X` may hold numbers, text, categories, dates and missing values, without preprocessing.

    Parameters
    ----------
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        Impurity measure that splits minimize. "log_loss" is the same as "entropy".
    splitter : {"best", "random"}, default="best"
        "best" evaluates every threshold of each sampled column. "random" evaluates one random threshold for
        each.
    max_depth : int or None, default=None
        Maximum number of splits between the root and a leaf. None means no limit.
    min_samples_split : int or float, default=2
        Minimum number of rows in a node that is split. A float is a fraction of all rows.
    min_samples_leaf : int or float, default=1
        Minimum number of rows in a leaf. A float is a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2", "third"} or None, default=None
        Number of columns to sample at each node. A float is a fraction of the columns, a string is that
        function of their number, and None means all. Sampling continues while every sampled column is
        constant in the node.
    max_leaf_nodes : int or None, default=None
        Maximum number of leaves. If it is set, the split with the largest gain is made first.
    min_impurity_decrease : float, default=0.0
        Minimum decrease in impurity, times the node's fraction of the total weight, that a split needs.
    random_state : int, RandomState, Generator or None, default=None
        Seed for the order of the columns, which breaks ties between splits, and for random thresholds.
    class_weight : "balanced", dict, list of dict or None, default=None
        Weight of each class, which multiplies `sample_weight`. "balanced" gives every class the same total
        weight. A list has one dict for each output.
    ccp_alpha : float, default=0.0
        Cost-complexity pruning parameter. A subtree is pruned if it decreases the impurity by at most this
        much for each of its splits.
    monotonic_cst : array-like of shape (n_columns,), dict or None, default=None
        Monotonic constraint of each column, or a dict by column name: 1 if the probability of the second
        class may only increase with the column, -1 if it may only decrease, and 0 for no constraint. It
        requires one output and at most two classes.
    categorical_features : "from_dtype", array-like or None, default="from_dtype"
        Names, indices or a boolean mask of the columns to treat as unordered categories, in addition to those
        with a categorical or text dtype. With None, no column is treated so: numeric categories are read as
        numbers, and other unordered categories are an error.

    Attributes
    ----------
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
    max_features_ : int
        The number of columns that `max_features` resolves to.
    is_categorical_ : ndarray of shape (n_columns,) or None
        Mask of the columns that are treated as unordered categories.
    tree_ : TreeView
        Read-only node arrays, in the layout of scikit-learn's `tree_`.
    feature_importances_ : ndarray of shape (n_columns,)
        The same as `mdi_importances_`.
    mdi_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the decrease in impurity on training rows.
    expected_value_ : ndarray of shape (n_classes,), or a list of them
        Baseline of `shap_values`.

    References
    ----------
    L. Breiman, J. Friedman, R. Olshen and C. Stone, "Classification and Regression Trees", Wadsworth, 1984.

    Examples
    --------
    >>> from trees import DecisionTreeClassifier
    >>> X = [[0.0], [1.0], [10.0], [11.0]]
    >>> y = ["low", "low", "high", "high"]
    >>> model = DecisionTreeClassifier(random_state=0).fit(X, y)
    >>> model.predict([[0.0], [11.0]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        random_state: RandomState = None,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())


class DecisionTreeRegressor(TreeRegressor, BaseDecisionTree):
    """Decision tree for regression (CART), with exact splits.

    `X` may hold numbers, text, categories, dates and missing values, without preprocessing.

    Parameters
    ----------
    criterion : {"squared_error", "absolute_error", "poisson"}, default="squared_error"
        Loss that splits minimize. A leaf predicts its median with "absolute_error", and otherwise its mean.
        "poisson" requires non-negative targets.
    splitter : {"best", "random"}, default="best"
        "best" evaluates every threshold of each sampled column. "random" evaluates one random threshold for
        each.
    max_depth : int or None, default=None
        Maximum number of splits between the root and a leaf. None means no limit.
    min_samples_split : int or float, default=2
        Minimum number of rows in a node that is split. A float is a fraction of all rows.
    min_samples_leaf : int or float, default=1
        Minimum number of rows in a leaf. A float is a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2", "third"} or None, default=None
        Number of columns to sample at each node. A float is a fraction of the columns, a string is that
        function of their number, and None means all. Sampling continues while every sampled column is
        constant in the node.
    max_leaf_nodes : int or None, default=None
        Maximum number of leaves. If it is set, the split with the largest gain is made first.
    min_impurity_decrease : float, default=0.0
        Minimum decrease in impurity, times the node's fraction of the total weight, that a split needs.
    random_state : int, RandomState, Generator or None, default=None
        Seed for the order of the columns, which breaks ties between splits, and for random thresholds.
    ccp_alpha : float, default=0.0
        Cost-complexity pruning parameter. A subtree is pruned if it decreases the impurity by at most this
        much for each of its splits.
    monotonic_cst : array-like of shape (n_columns,), dict or None, default=None
        Monotonic constraint of each column, or a dict by column name: 1 if the prediction may only increase
        with the column, -1 if it may only decrease, and 0 for no constraint. It requires one output.
    categorical_features : "from_dtype", array-like or None, default="from_dtype"
        Names, indices or a boolean mask of the columns to treat as unordered categories, in addition to those
        with a categorical or text dtype. With None, no column is treated so: numeric categories are read as
        numbers, and other unordered categories are an error.

    Attributes
    ----------
    n_features_in_ : int
        Number of training columns.
    feature_names_in_ : ndarray of shape (n_columns,)
        Names of the training columns. It is set only if they are all strings.
    n_outputs_ : int
        Number of target columns.
    max_features_ : int
        The number of columns that `max_features` resolves to.
    is_categorical_ : ndarray of shape (n_columns,) or None
        Mask of the columns that are treated as unordered categories.
    tree_ : TreeView
        Read-only node arrays, in the layout of scikit-learn's `tree_`.
    feature_importances_ : ndarray of shape (n_columns,)
        The same as `mdi_importances_`.
    mdi_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the decrease in impurity on training rows.
    expected_value_ : float or ndarray of shape (n_outputs,)
        Baseline of `shap_values`.

    References
    ----------
    L. Breiman, J. Friedman, R. Olshen and C. Stone, "Classification and Regression Trees", Wadsworth, 1984.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor
    >>> X = [[0.0], [1.0], [10.0], [11.0]]
    >>> y = [1.0, 1.0, 5.0, 5.0]
    >>> model = DecisionTreeRegressor(random_state=0).fit(X, y)
    >>> model.predict([[0.0], [11.0]]).tolist()
    [1.0, 5.0]
    """

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        random_state: RandomState = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())
