"""The public classes `KNNClassifier` and `KNNRegressor`. Their methods are in `base`."""

from typing import Any

from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.algorithms.random import RandomState
from fastneighbors.estimators.knn.base import BaseKNN
from fastneighbors.estimators.knn.tuning.scoring import Scoring
from fastneighbors.estimators.prediction import ClassifierVoteMixin, RegressorVoteMixin
from fastneighbors.estimators.targets import Weights


class KNNClassifier(ClassifierVoteMixin, BaseKNN):
    """Classifier that predicts by a vote of the nearest training rows, and tunes its own settings.

    It accepts numeric, boolean, categorical, text and date columns, with missing values. `fit` chooses each
    of `n_neighbors`, `weights` and `scale` that is "auto" by leave-one-out validation.

    Parameters
    ----------
    n_neighbors : "auto" or int, default="auto"
        Number of neighbors that vote.
    weights : {"auto", "uniform", "distance"} or callable, default="auto"
        Weight of each neighbor. "distance" uses the inverse of the distance. A callable maps an array of
        distances to non-negative weights of the same shape.
    scale : {"auto", "standard", "whiten", "relevance"} or None, default="auto"
        Scaling of the columns. None leaves numbers unchanged. "standard" gives each numeric column variance
        1, and "whiten" also removes their correlations. "relevance" standardizes, and then weights each
        column by how well it predicts `y`, with a diagonal form of neighborhood components analysis [2]_.
        "auto" keeps the simplest scale unless another is better by more than one standard error.
    metric : str, default="euclidean"
        One of "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "mahalanobis", "haversine"
        (latitude and longitude in radians) and "inner_product".
    scoring : str, callable or None, default=None
        What validation maximizes: the name of a scikit-learn scorer, or a function of (model, X, y).
        None minimizes the Brier score.
    backend : {"auto", "brute", "kdtree", "graph", "hnsw", "ivf"} or backend settings, default="auto"
        Search structure. "brute" and "kdtree" are exact, and the other three are approximate. "auto" selects
        the fastest for the data, and is exact unless `recall` is below 1.
    recall : float in (0, 1] or None, default=None
        Target mean recall. None means exact search, or 0.95 for an approximate backend.
    n_jobs : int or None, default=None
        Number of threads. None uses every core that the process may use.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling the validation rows and for building the index. None means a fixed seed.
    p : float or None, default=None
        Power of the "minkowski" metric. None means 2.
    class_weight : "balanced", dict, list of dict or None, default=None
        Factor on the vote of each class's rows. "balanced" is inversely proportional to the class
        frequency. For several outputs, pass one dict per output.
    categorical_features : "from_dtype", array-like or None, default="from_dtype"
        Additional columns to treat as unordered categories, as names, positions or a boolean mask.
        "from_dtype" uses only the column types. With None, categories that are numbers are read as
        numbers whatever their dtype, as in scikit-learn.

    Attributes
    ----------
    n_neighbors_ : int
        The number of neighbors in use.
    weights_ : str or callable
        The weighting in use.
    scale_ : str or None
        The scale in use.
    validation_score_ : float
        Leave-one-out accuracy with those settings.
    validation_curve_ : ValidationCurve
        Leave-one-out value of `scoring` for each candidate k and weighting.
    smoothing_ : float, or a list with one float per output
        Weight of the uniform distribution that `predict_proba` mixes with the vote, chosen to minimize the
        leave-one-out log loss. It is 0 if `fit` has nothing to validate. It never changes `predict`.
    classes_ : ndarray of shape (n_classes,), or a list with one such array per output
        Sorted class labels.
    outputs_2d_ : bool
        Whether `y` has several outputs.
    n_samples_fit_ : int
        Number of indexed training rows, which excludes rows of weight 0.
    n_features_in_ : int
        Number of columns in `X`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the columns. Defined only if `X` has column names that are strings.

    References
    ----------
    .. [1] T. Cover and P. Hart, "Nearest Neighbor Pattern Classification", IEEE Transactions on Information
       Theory 13(1), 1967.
    .. [2] J. Goldberger, S. Roweis, G. Hinton and R. Salakhutdinov, "Neighbourhood Components Analysis",
       Advances in Neural Information Processing Systems 17, 2004.

    Examples
    --------
    >>> from fastneighbors import KNNClassifier
    >>> X = {"size": [1, 2, 3, 10, 11, 12], "color": ["red", "red", None, "blue", "blue", "blue"]}
    >>> model = KNNClassifier().fit(X, ["a", "a", "a", "b", "b", "b"])
    >>> model.predict({"size": [2, 9], "color": ["red", "blue"]}).tolist()
    ['a', 'b']
    >>> model.validation_score_
    1.0
    """

    def __init__(
        self,
        n_neighbors: int | str = "auto",
        weights: Weights = "auto",
        scale: str | None = "auto",
        metric: str = "euclidean",
        scoring: Scoring = None,
        backend: BackendChoice = "auto",
        recall: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        *,
        p: float | None = None,
        class_weight: Any = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())


class KNNRegressor(RegressorVoteMixin, BaseKNN):
    """Regressor that predicts the mean target of the nearest training rows, and tunes its own settings.

    It accepts numeric, boolean, categorical, text and date columns, with missing values. `fit` chooses each
    of `n_neighbors`, `weights` and `scale` that is "auto" by leave-one-out validation.

    Parameters
    ----------
    n_neighbors : "auto" or int, default="auto"
        Number of neighbors that are averaged.
    weights : {"auto", "uniform", "distance"} or callable, default="auto"
        Weight of each neighbor. "distance" uses the inverse of the distance. A callable maps an array of
        distances to non-negative weights of the same shape.
    scale : {"auto", "standard", "whiten", "relevance"} or None, default="auto"
        Scaling of the columns. None leaves numbers unchanged. "standard" gives each numeric column variance
        1, and "whiten" also removes their correlations. "relevance" standardizes, and then weights each
        column by how well it predicts `y`, with a diagonal form of neighborhood components analysis [2]_.
        "auto" keeps the simplest scale unless another is better by more than one standard error.
    metric : str, default="euclidean"
        One of "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "mahalanobis", "haversine"
        (latitude and longitude in radians) and "inner_product".
    scoring : str, callable or None, default=None
        What validation maximizes: the name of a scikit-learn scorer, or a function of (model, X, y).
        None minimizes the squared error.
    backend : {"auto", "brute", "kdtree", "graph", "hnsw", "ivf"} or backend settings, default="auto"
        Search structure. "brute" and "kdtree" are exact, and the other three are approximate. "auto" selects
        the fastest for the data, and is exact unless `recall` is below 1.
    recall : float in (0, 1] or None, default=None
        Target mean recall. None means exact search, or 0.95 for an approximate backend.
    n_jobs : int or None, default=None
        Number of threads. None uses every core that the process may use.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling the validation rows and for building the index. None means a fixed seed.
    p : float or None, default=None
        Power of the "minkowski" metric. None means 2.
    categorical_features : "from_dtype", array-like or None, default="from_dtype"
        Additional columns to treat as unordered categories, as names, positions or a boolean mask.
        "from_dtype" uses only the column types. With None, categories that are numbers are read as
        numbers whatever their dtype, as in scikit-learn.

    Attributes
    ----------
    n_neighbors_ : int
        The number of neighbors in use.
    weights_ : str or callable
        The weighting in use.
    scale_ : str or None
        The scale in use.
    validation_score_ : float
        Leave-one-out R² with those settings.
    validation_curve_ : ValidationCurve
        Leave-one-out value of `scoring` for each candidate k and weighting.
    n_samples_fit_ : int
        Number of indexed training rows, which excludes rows of weight 0.
    n_features_in_ : int
        Number of columns in `X`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the columns. Defined only if `X` has column names that are strings.

    References
    ----------
    .. [1] N. S. Altman, "An Introduction to Kernel and Nearest-Neighbor Nonparametric Regression", The
       American Statistician 46(3), 1992.
    .. [2] J. Goldberger, S. Roweis, G. Hinton and R. Salakhutdinov, "Neighbourhood Components Analysis",
       Advances in Neural Information Processing Systems 17, 2004.

    Examples
    --------
    >>> from fastneighbors import KNNRegressor
    >>> model = KNNRegressor(n_neighbors=2, weights="uniform").fit([[0], [1], [2], [3]], [0, 10, 20, 30])
    >>> model.predict([[1.4]]).tolist()
    [15.0]
    """

    def __init__(
        self,
        n_neighbors: int | str = "auto",
        weights: Weights = "auto",
        scale: str | None = "auto",
        metric: str = "euclidean",
        scoring: Scoring = None,
        backend: BackendChoice = "auto",
        recall: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        *,
        p: float | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        self._store_parameters(locals())
