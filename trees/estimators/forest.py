"""Random forests and extremely randomized trees."""

from typing import Any

from fastneighbors.core.algorithms.random import RandomState
from trees.estimators.base import TreeClassifier
from trees.estimators.base_forest import BaseForest
from trees.estimators.forest_regressor import BaseForestRegressor
from trees.estimators.oob_attributes import OobScore


class RandomForestClassifier(TreeClassifier, BaseForest):
    """Random forest of exact classification trees.

    Each tree is trained on a bootstrap sample, and each split is the best of all thresholds of the sampled
    columns. Trees are trained in parallel and scored out of bag. `X` may hold numbers, text, categories,
    dates and missing values, without preprocessing.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        Impurity measure that splits minimize. "log_loss" is the same as "entropy".
    max_depth : int or None, default=None
        Maximum number of splits between the root and a leaf. None means no limit.
    min_samples_split : int or float, default=2
        Minimum number of rows in a node that is split. A float is a fraction of all rows.
    min_samples_leaf : int or float, default=1
        Minimum number of rows in a leaf. A float is a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2", "third"} or None, default="sqrt"
        Number of columns to sample at each node. A float is a fraction of the columns, a string is that
        function of their number, and None means all. Sampling continues while every sampled column is
        constant in the node.
    max_leaf_nodes : int or None, default=None
        Maximum number of leaves. If it is set, the split with the largest gain is made first.
    min_impurity_decrease : float, default=0.0
        Minimum decrease in impurity, times the node's fraction of the total weight, that a split needs.
    bootstrap : bool, default=True
        Whether each tree is trained on rows drawn with replacement, or on all rows. With True, sample and
        class weights set the probability that a row is drawn.
    max_samples : int, float or None, default=None
        Number of rows to draw for each tree, with `bootstrap=True`. A float is a fraction of their total
        weight. None means the number of rows.
    oob_score : "auto", bool, str or callable, default="auto"
        Whether to compute the out-of-bag attributes. "auto" computes them if `bootstrap` is True. The name
        of a scikit-learn scorer, such as "roc_auc", replaces accuracy in `oob_score_` and
        `oob_curve_`. A function of `(y_true, y_pred)` replaces it in `oob_score_` only.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted trees, and adds trees up to `n_estimators`.
    n_jobs : int or None, default=None
        Number of threads for fitting and prediction. None means every core that the process may use, -1 every
        core, and -2 all but one.
    verbose : int, default=0
        Above 0, the progress bar is shown immediately, and also outside terminals.
    random_state : int, RandomState, Generator or None, default=None
        Seed for the sampling of rows and columns. With an int, the forest is the same for any `n_jobs`.
    class_weight : {"balanced", "balanced_subsample"}, dict, list of dict or None, default=None
        Weight of each class, which multiplies `sample_weight`. "balanced" gives every class the same total
        weight, and "balanced_subsample" does so within each tree's bootstrap sample. A list has one dict for
        each output.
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
    estimators_ : list of DecisionTreeClassifier
        The fitted trees, read-only.
    estimators_samples_ : list of ndarray
        The row indices that were drawn for each tree.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the gain on out-of-bag rows, or `mdi_importances_` if there are none.
    mdi_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the decrease in impurity on training rows.
    expected_value_ : ndarray of shape (n_classes,), or a list of them
        Baseline of `shap_values`.
    oob_score_ : float
        Accuracy when each training row is predicted by the trees that were not trained on it. The `oob_`
        attributes are set only if `oob_score` enables them.
    oob_decision_function_ : ndarray of shape (n_rows, n_classes)
        Out-of-bag class probabilities. A row that every tree was trained on is NaN, and is not scored.
    oob_curve_ : ndarray of shape (n_estimators,)
        Out-of-bag score of the first 1, 2, ... trees.

    References
    ----------
    L. Breiman, "Random Forests", Machine Learning 45(1), 2001.

    Examples
    --------
    >>> from trees import RandomForestClassifier
    >>> X = [[0.0], [1.0], [10.0], [11.0]] * 10
    >>> y = ["low", "low", "high", "high"] * 10
    >>> model = RandomForestClassifier(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict([[0.0], [11.0]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        max_samples: float | None = None,
        oob_score: OobScore = "auto",
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: RandomState = None,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())


class RandomForestRegressor(BaseForestRegressor):
    """Random forest of exact regression trees.

    Each tree is trained on a bootstrap sample, and each split is the best of all thresholds of the sampled
    columns. Trees are trained in parallel and scored out of bag. `X` may hold numbers, text, categories,
    dates and missing values, without preprocessing.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"squared_error", "absolute_error", "poisson"}, default="squared_error"
        Loss that splits minimize. A leaf predicts its median with "absolute_error", and otherwise its mean.
        "poisson" requires non-negative targets.
    max_depth : int or None, default=None
        Maximum number of splits between the root and a leaf. None means no limit.
    min_samples_split : int or float, default=2
        Minimum number of rows in a node that is split. A float is a fraction of all rows.
    min_samples_leaf : int or float, default=1
        Minimum number of rows in a leaf. A float is a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2", "third"} or None, default="third"
        Number of columns to sample at each node. A float is a fraction of the columns, a string is that
        function of their number, and None means all. Sampling continues while every sampled column is
        constant in the node.
    max_leaf_nodes : int or None, default=None
        Maximum number of leaves. If it is set, the split with the largest gain is made first.
    min_impurity_decrease : float, default=0.0
        Minimum decrease in impurity, times the node's fraction of the total weight, that a split needs.
    bootstrap : bool, default=True
        Whether each tree is trained on rows drawn with replacement, or on all rows. With True, sample weights
        set the probability that a row is drawn.
    max_samples : int, float or None, default=None
        Number of rows to draw for each tree, with `bootstrap=True`. A float is a fraction of their total
        weight. None means the number of rows.
    oob_score : "auto", bool, str or callable, default="auto"
        Whether to compute the out-of-bag attributes. "auto" computes them if `bootstrap` is True. The name
        of a scikit-learn scorer, such as "neg_mean_absolute_error", replaces R² in `oob_score_` and
        `oob_curve_`. A function of `(y_true, y_pred)` replaces it in `oob_score_` only.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted trees, and adds trees up to `n_estimators`.
    n_jobs : int or None, default=None
        Number of threads for fitting and prediction. None means every core that the process may use, -1 every
        core, and -2 all but one.
    verbose : int, default=0
        Above 0, the progress bar is shown immediately, and also outside terminals.
    random_state : int, RandomState, Generator or None, default=None
        Seed for the sampling of rows and columns. With an int, the forest is the same for any `n_jobs`.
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
    estimators_ : list of DecisionTreeRegressor
        The fitted trees, read-only.
    estimators_samples_ : list of ndarray
        The row indices that were drawn for each tree.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the gain on out-of-bag rows, or `mdi_importances_` if there are none.
    mdi_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the decrease in impurity on training rows.
    expected_value_ : float or ndarray of shape (n_outputs,)
        Baseline of `shap_values`.
    oob_score_ : float
        R² when each training row is predicted by the trees that were not trained on it. The `oob_` attributes
        are set only if `oob_score` enables them.
    oob_prediction_ : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        Out-of-bag predictions. A row that every tree was trained on is NaN, and is not scored.
    oob_curve_ : ndarray of shape (n_estimators,)
        Out-of-bag score of the first 1, 2, ... trees.

    References
    ----------
    L. Breiman, "Random Forests", Machine Learning 45(1), 2001.

    N. Meinshausen, "Quantile Regression Forests", Journal of Machine Learning Research 7, 2006.

    Examples
    --------
    >>> from trees import RandomForestRegressor
    >>> X = [[0.0], [1.0], [10.0], [11.0]] * 10
    >>> y = [1.0, 1.0, 5.0, 5.0] * 10
    >>> model = RandomForestRegressor(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict([[0.0], [11.0]]).tolist()
    [1.0, 5.0]
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "third",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        max_samples: float | None = None,
        oob_score: OobScore = "auto",
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: RandomState = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())


class ExtraTreesClassifier(TreeClassifier, BaseForest):
    """Forest of extremely randomized classification trees.

    Each node evaluates one random threshold for each sampled column, and by default each tree is trained on
    all rows. `X` may hold numbers, text, categories, dates and missing values, without preprocessing.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        Impurity measure that splits minimize. "log_loss" is the same as "entropy".
    max_depth : int or None, default=None
        Maximum number of splits between the root and a leaf. None means no limit.
    min_samples_split : int or float, default=2
        Minimum number of rows in a node that is split. A float is a fraction of all rows.
    min_samples_leaf : int or float, default=1
        Minimum number of rows in a leaf. A float is a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2", "third"} or None, default="sqrt"
        Number of columns to sample at each node. A float is a fraction of the columns, a string is that
        function of their number, and None means all. Sampling continues while every sampled column is
        constant in the node.
    max_leaf_nodes : int or None, default=None
        Maximum number of leaves. If it is set, the split with the largest gain is made first.
    min_impurity_decrease : float, default=0.0
        Minimum decrease in impurity, times the node's fraction of the total weight, that a split needs.
    bootstrap : bool, default=False
        Whether each tree is trained on rows drawn with replacement, or on all rows. With True, sample and
        class weights set the probability that a row is drawn.
    max_samples : int, float or None, default=None
        Number of rows to draw for each tree, with `bootstrap=True`. A float is a fraction of their total
        weight. None means the number of rows.
    oob_score : "auto", bool, str or callable, default="auto"
        Whether to compute the out-of-bag attributes. "auto" computes them if `bootstrap` is True. The name
        of a scikit-learn scorer, such as "roc_auc", replaces accuracy in `oob_score_` and
        `oob_curve_`. A function of `(y_true, y_pred)` replaces it in `oob_score_` only.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted trees, and adds trees up to `n_estimators`.
    n_jobs : int or None, default=None
        Number of threads for fitting and prediction. None means every core that the process may use, -1 every
        core, and -2 all but one.
    verbose : int, default=0
        Above 0, the progress bar is shown immediately, and also outside terminals.
    random_state : int, RandomState, Generator or None, default=None
        Seed for the sampling of rows and columns and for the thresholds. With an int, the forest is the same
        for any `n_jobs`.
    class_weight : {"balanced", "balanced_subsample"}, dict, list of dict or None, default=None
        Weight of each class, which multiplies `sample_weight`. "balanced" gives every class the same total
        weight, and "balanced_subsample" does so within each tree's bootstrap sample. A list has one dict for
        each output.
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
    estimators_ : list of DecisionTreeClassifier
        The fitted trees, read-only.
    estimators_samples_ : list of ndarray
        The row indices that were drawn for each tree.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the gain on out-of-bag rows, or `mdi_importances_` if there are none.
    mdi_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the decrease in impurity on training rows.
    expected_value_ : ndarray of shape (n_classes,), or a list of them
        Baseline of `shap_values`.
    oob_score_ : float
        Accuracy when each training row is predicted by the trees that were not trained on it. The `oob_`
        attributes are set only if `oob_score` enables them.
    oob_decision_function_ : ndarray of shape (n_rows, n_classes)
        Out-of-bag class probabilities. A row that every tree was trained on is NaN, and is not scored.
    oob_curve_ : ndarray of shape (n_estimators,)
        Out-of-bag score of the first 1, 2, ... trees.

    References
    ----------
    P. Geurts, D. Ernst and L. Wehenkel, "Extremely randomized trees", Machine Learning 63(1), 2006.

    Examples
    --------
    >>> from trees import ExtraTreesClassifier
    >>> X = [[0.0], [1.0], [10.0], [11.0]] * 10
    >>> y = ["low", "low", "high", "high"] * 10
    >>> model = ExtraTreesClassifier(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict([[0.0], [11.0]]).tolist()
    ['low', 'high']
    """

    _splitter = "random"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        max_samples: float | None = None,
        oob_score: OobScore = "auto",
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: RandomState = None,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())


class ExtraTreesRegressor(BaseForestRegressor):
    """Forest of extremely randomized regression trees.

    Each node evaluates one random threshold for each sampled column, and by default each tree is trained on
    all rows. `X` may hold numbers, text, categories, dates and missing values, without preprocessing.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"squared_error", "absolute_error", "poisson"}, default="squared_error"
        Loss that splits minimize. A leaf predicts its median with "absolute_error", and otherwise its mean.
        "poisson" requires non-negative targets.
    max_depth : int or None, default=None
        Maximum number of splits between the root and a leaf. None means no limit.
    min_samples_split : int or float, default=2
        Minimum number of rows in a node that is split. A float is a fraction of all rows.
    min_samples_leaf : int or float, default=1
        Minimum number of rows in a leaf. A float is a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2", "third"} or None, default="third"
        Number of columns to sample at each node. A float is a fraction of the columns, a string is that
        function of their number, and None means all. Sampling continues while every sampled column is
        constant in the node.
    max_leaf_nodes : int or None, default=None
        Maximum number of leaves. If it is set, the split with the largest gain is made first.
    min_impurity_decrease : float, default=0.0
        Minimum decrease in impurity, times the node's fraction of the total weight, that a split needs.
    bootstrap : bool, default=False
        Whether each tree is trained on rows drawn with replacement, or on all rows. With True, sample weights
        set the probability that a row is drawn.
    max_samples : int, float or None, default=None
        Number of rows to draw for each tree, with `bootstrap=True`. A float is a fraction of their total
        weight. None means the number of rows.
    oob_score : "auto", bool, str or callable, default="auto"
        Whether to compute the out-of-bag attributes. "auto" computes them if `bootstrap` is True. The name
        of a scikit-learn scorer, such as "neg_mean_absolute_error", replaces R² in `oob_score_` and
        `oob_curve_`. A function of `(y_true, y_pred)` replaces it in `oob_score_` only.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted trees, and adds trees up to `n_estimators`.
    n_jobs : int or None, default=None
        Number of threads for fitting and prediction. None means every core that the process may use, -1 every
        core, and -2 all but one.
    verbose : int, default=0
        Above 0, the progress bar is shown immediately, and also outside terminals.
    random_state : int, RandomState, Generator or None, default=None
        Seed for the sampling of rows and columns and for the thresholds. With an int, the forest is the same
        for any `n_jobs`.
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
    estimators_ : list of DecisionTreeRegressor
        The fitted trees, read-only.
    estimators_samples_ : list of ndarray
        The row indices that were drawn for each tree.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the gain on out-of-bag rows, or `mdi_importances_` if there are none.
    mdi_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the decrease in impurity on training rows.
    expected_value_ : float or ndarray of shape (n_outputs,)
        Baseline of `shap_values`.
    oob_score_ : float
        R² when each training row is predicted by the trees that were not trained on it. The `oob_` attributes
        are set only if `oob_score` enables them.
    oob_prediction_ : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        Out-of-bag predictions. A row that every tree was trained on is NaN, and is not scored.
    oob_curve_ : ndarray of shape (n_estimators,)
        Out-of-bag score of the first 1, 2, ... trees.

    References
    ----------
    P. Geurts, D. Ernst and L. Wehenkel, "Extremely randomized trees", Machine Learning 63(1), 2006.

    N. Meinshausen, "Quantile Regression Forests", Journal of Machine Learning Research 7, 2006.

    Examples
    --------
    >>> from trees import ExtraTreesRegressor
    >>> X = [[0.0], [1.0], [10.0], [11.0]] * 10
    >>> y = [1.0, 1.0, 5.0, 5.0] * 10
    >>> model = ExtraTreesRegressor(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict([[0.0], [11.0]]).tolist()
    [1.0, 5.0]
    """

    _splitter = "random"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "third",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        max_samples: float | None = None,
        oob_score: OobScore = "auto",
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: RandomState = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())
