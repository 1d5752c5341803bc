"""One small model of each class, and the outputs by which two models are compared.

`python -m tests.serialization.models` writes the fixtures that are missing from saved/. Never change or
regenerate an existing fixture, since it represents users' files. The keys of `collect_outputs` and the column
labels of the training table are stored in the fixtures.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import is_classifier

import fastneighbors
import trees
from fastneighbors.core.serialization.archive import VERSION
from tests.trees.tuned.helpers import reduce_tree_counts

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"


def make_numeric_rows(n_rows, start=0):
    """Return rows from a formula, since NumPy does not guarantee stable random streams."""
    return (np.arange(start, start + n_rows)[:, None] ** 2 * [37, 101, 211] + [1, 5, 9]) % 1009 / 100


def make_mixed_table(n_rows, start=0):
    X = make_numeric_rows(n_rows, start)
    rows = np.arange(start, start + n_rows)
    return pd.DataFrame(
        {
            "size": np.where(rows % 11, X[:, 0], np.nan),
            "colour": np.array(["red", "green", "blue"])[rows % 3],
            "shop": [f"shop {row % 12}" for row in rows],
            "band": pd.cut(X[:, 1], [-1, 3, 6, 11]),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(X[:, 2], "D"),
        }
    )


def make_regression_targets(n_rows):
    rows = np.arange(n_rows)
    return make_numeric_rows(n_rows)[:, 0] / 3 + 4 * (rows % 12 % 5 < 2) + (rows % 3 == 1)


def make_class_labels(n_rows):
    return np.array(["low", "mid", "high"])[np.digitize(make_regression_targets(n_rows), [2, 5])]


def update_index(index):
    """Add and remove rows, so that every segment has rows and the ids are not consecutive."""
    index.remove(range(0, 90, 2))
    index.add(make_numeric_rows(20, 300))
    index.add(make_numeric_rows(3, 320))
    index.remove([1, 5, 181, 200])
    return index


def make_rows_with_duplicates():
    return np.vstack([make_numeric_rows(170), make_numeric_rows(10)])


def fit_on_table(model):
    return model.fit(
        make_mixed_table(120), (make_class_labels if is_classifier(model) else make_regression_targets)(120)
    )


def build_index_with_ids():
    index = fastneighbors.NeighborIndex(
        make_rows_with_duplicates().astype(np.float32), "cosine", ids=[f"sku-é{row}" for row in range(180)]
    )
    index.upsert(make_numeric_rows(2, 300), ["sku-é7", "new"])
    index.remove(["sku-é3"])
    return index


def fit_tuned_forest(cls):
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_tree_counts(monkeypatch)
        return fit_on_table(cls(random_state=0))


NEW_IN_VERSION_2 = {"index_graph", "index_ids", "tuned_classifier", "tuned_regressor"}
BUILDERS = {
    "index_ids": build_index_with_ids,
    "index_brute": lambda: update_index(
        fastneighbors.NeighborIndex(make_rows_with_duplicates(), "mahalanobis", "brute")
    ),
    "index_kdtree": lambda: update_index(
        fastneighbors.NeighborIndex(make_rows_with_duplicates(), "minkowski", fastneighbors.KDTree(8), p=1)
    ),
    "index_ivf": lambda: update_index(
        fastneighbors.NeighborIndex(make_rows_with_duplicates(), backend=fastneighbors.IVF(12, 1))
    ),
    "index_graph": lambda: update_index(
        fastneighbors.NeighborIndex(make_rows_with_duplicates(), backend=fastneighbors.Graph(4, 2, 1))
    ),
    "index_hnsw": lambda: update_index(
        fastneighbors.NeighborIndex(
            make_rows_with_duplicates(), backend=fastneighbors.HNSW(2, 4, 1), n_jobs=1
        )
    ),
    "knn_classifier": lambda: fit_on_table(fastneighbors.KNNClassifier(class_weight={"low": 2})),
    "knn_regressor": lambda: fit_on_table(fastneighbors.KNNRegressor(scale="whiten")),
    "kneighbors_classifier": lambda: fastneighbors.KNeighborsClassifier().fit(
        make_numeric_rows(60), make_class_labels(60)
    ),
    "kneighbors_regressor": lambda: fastneighbors.KNeighborsRegressor(weights="distance").fit(
        make_numeric_rows(60), make_regression_targets(60)
    ),
    "kneighbors_transformer": lambda: fastneighbors.KNeighborsTransformer().fit(make_numeric_rows(60)),
    "nearest_sparse": lambda: fastneighbors.NearestNeighbors().fit(
        scipy.sparse.csr_array(make_numeric_rows(60) // 4)
    ),
    "tree_classifier": lambda: fit_on_table(trees.DecisionTreeClassifier(max_depth=3, random_state=0)),
    "tree_regressor": lambda: fit_on_table(trees.DecisionTreeRegressor(max_depth=4, random_state=0)),
    "forest_classifier": lambda: fit_on_table(trees.RandomForestClassifier(3, random_state=0)),
    "forest_regressor": lambda: fit_on_table(trees.RandomForestRegressor(3, random_state=0)),
    "extra_classifier": lambda: fit_on_table(trees.ExtraTreesClassifier(2, max_depth=4, random_state=0)),
    "extra_regressor": lambda: fit_on_table(trees.ExtraTreesRegressor(2, max_depth=4, random_state=0)),
    "tuned_classifier": lambda: fit_tuned_forest(trees.TunedForestClassifier),
    "tuned_regressor": lambda: fit_tuned_forest(trees.TunedForestRegressor),
}


def collect_outputs(model):
    """Return the model's outputs by name, mostly for rows that it was not trained on."""
    X = make_mixed_table(40, 110) if hasattr(model, "feature_names_in_") else make_numeric_rows(40, 500)
    if isinstance(model, fastneighbors.NeighborIndex):
        distances, ids = model.query(X, 6)
        within = model.query_radius(X, 1.505)
        outputs = {"distances": distances, "ids": ids, "own": model.query(k=2)[1], "within": within[1]}
        outputs |= {"live": model.ids, "backend": np.array(model.backend)}
        return {name: each.astype(str) if each.dtype == object else each for name, each in outputs.items()}
    outputs = {
        name: np.asarray(getattr(model, name)(X))
        for name in ("predict", "predict_proba", "kneighbors", "apply")
        if hasattr(model, name)
    }
    if hasattr(model, "predict_quantiles"):
        outputs["quantiles"] = model.predict_quantiles(X, [0.1, 0.9])
    attribute_names = "classes_", "n_neighbors_", "validation_score_", "oob_curve_", "feature_importances_"
    return outputs | {
        name: np.asarray(getattr(model, name)) for name in attribute_names if hasattr(model, name)
    }


def assert_same_outputs(first, second):
    np.testing.assert_equal(collect_outputs(first), collect_outputs(second))


def get_outputs_path(name, version):
    return FIXTURE_DIRECTORY / (f"{name}.answers.npz" if version == 1 else f"{name}.v{version}.answers.npz")


if __name__ == "__main__":
    for name, build in BUILDERS.items():
        if not (path := FIXTURE_DIRECTORY / f"{name}.v{VERSION}").exists():
            (model := build()).save(path)
            expected = collect_outputs(type(model).load(path))
            np.savez_compressed(get_outputs_path(name, VERSION), kind=type(model).__name__, **expected)
