"""Adapters that give every library the same interface and thread count.

An index builder takes `X` and returns a function from `(queries, k)` to neighbor ids. A forest trainer takes
`(task, n_trees, leaf_size, X, y)` and returns a prediction function. With `leaf_size=None` it uses the
library's defaults, and otherwise leaves of about that many rows and the `max_features` of `make_forest`.
"""

import math
from functools import partial

import pytest

N_THREADS = 2
OURS = "fastneighbors"


def import_or_skip(module_name):
    return pytest.importorskip(module_name, reason=f"{module_name} is not installed", exc_type=ImportError)


def _build_neighbor_index(X):
    index = import_or_skip("fastneighbors").NeighborIndex(X, n_jobs=N_THREADS)
    return lambda queries, k: index.query(queries, k)[1]


def _build_sklearn_brute_force(module_name, X):
    model = import_or_skip(module_name).NearestNeighbors(algorithm="brute", n_jobs=N_THREADS).fit(X)
    return lambda queries, k: model.kneighbors(queries, k)[1]


def _build_faiss_flat(X):
    index = import_or_skip("faiss").IndexFlatL2(X.shape[1])
    index.add(X)
    return lambda queries, k: index.search(queries, k)[1]


def _build_pykdtree(X):
    tree = import_or_skip("pykdtree.kdtree").KDTree(X)
    return lambda queries, k: tree.query(queries, k)[1]


def _build_scipy_tree(X):
    tree = import_or_skip("scipy.spatial").KDTree(X, balanced_tree=False)  # This is SciPy's faster build.
    return lambda queries, k: tree.query(queries, k, workers=N_THREADS)[1]


def _build_nanoflann(X):
    tree = import_or_skip("pynanoflann").KDTree()
    tree.fit(X)
    return lambda queries, k: tree.kneighbors(queries, k, n_jobs=N_THREADS)[1]


BRUTE_FORCE_BUILDERS = {
    OURS: _build_neighbor_index,
    "intelex": partial(_build_sklearn_brute_force, "sklearnex.neighbors"),
    "faiss": _build_faiss_flat,
    "scikit-learn": partial(_build_sklearn_brute_force, "sklearn.neighbors"),
}
KDTREE_BUILDERS = {
    OURS: _build_neighbor_index,
    "pykdtree": _build_pykdtree,
    "scipy": _build_scipy_tree,
    "nanoflann": _build_nanoflann,
}
FOREST_MODULES = {OURS: "trees", "intelex": "sklearnex.ensemble", "scikit-learn": "sklearn.ensemble"}


def make_forest(library, task, n_trees, n_columns):
    """Return a full-depth forest with the same settings in every library. Ours also scores out of bag."""
    module = import_or_skip(FOREST_MODULES[library])
    params = {"n_estimators": n_trees, "n_jobs": N_THREADS, "random_state": 0}
    if task == "regression":
        return module.RandomForestRegressor(max_features=math.ceil(n_columns / 3), **params)
    return module.RandomForestClassifier(max_features="sqrt", **params)


def _train_sklearn_style(library, task, n_trees, leaf_size, X, y):
    forest = make_forest(library, task, n_trees, X.shape[1])
    return forest.set_params(min_samples_leaf=leaf_size or 1).fit(X, y).predict


def _to_column_dict(X):
    return {f"x{index}": column for index, column in enumerate(X.T)}


def _train_ydf(task, n_trees, leaf_size, X, y):
    """Train a YDF regressor or binary classifier. Its option to discretize columns is no faster."""
    ydf = import_or_skip("ydf")
    is_regression = task == "regression"
    learner = ydf.RandomForestLearner(
        "y",
        ydf.Task.REGRESSION if is_regression else ydf.Task.CLASSIFICATION,
        num_trees=n_trees,
        num_threads=N_THREADS,
        winner_take_all=False,  # Average the trees' probabilities, as the other libraries do.
        compute_oob_performances=False,
        **{"min_examples": leaf_size, "max_depth": -1} if leaf_size else {},
    )
    model = learner.train(_to_column_dict(X) | {"y": y}, verbose=0)

    def predict(X_test):
        predictions = model.predict(_to_column_dict(X_test), num_threads=N_THREADS)
        return predictions if is_regression else predictions > 0.5

    return predict


def _train_fastforest(task, n_trees, leaf_size, X, y):
    """Train fast.ai's forest, which scores splits on a sample of rows and limits the size of split nodes."""
    module = import_or_skip("fastforest")
    is_regression = task == "regression"
    params = {}
    if leaf_size:
        params = {"min_node_size": 2 * leaf_size, "max_features": 1 / 3 if is_regression else "sqrt"}
    cls = module.FastForest if is_regression else module.FastForestClassifier
    return cls(n_trees, seed=0, **params).fit(X, y).predict


FOREST_TRAINERS = {
    OURS: partial(_train_sklearn_style, OURS),
    "intelex": partial(_train_sklearn_style, "intelex"),
    "YDF": _train_ydf,
    "fastforest": _train_fastforest,
}
