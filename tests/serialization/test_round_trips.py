"""A saved and loaded model behaves as the original does."""

import copy
import datetime as dt
import pickle
from decimal import Decimal

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import fastneighbors
import trees
from fastneighbors.core.parallel.pool import Job
from tests.serialization.models import (
    BUILDERS,
    FIXTURE_DIRECTORY,
    NEW_IN_VERSION_2,
    assert_same_outputs,
    collect_outputs,
    get_outputs_path,
    make_class_labels,
    make_mixed_table,
    make_numeric_rows,
    make_regression_targets,
)


def compact_if_approximate(model):
    """Return what a loaded model must equal. Compaction can change an approximate index's results."""
    if not isinstance(model, fastneighbors.NeighborIndex) or model.backend not in ("ivf", "graph", "hnsw"):
        return model
    index = copy.copy(model)
    index._index.snapshot = index._index.snapshot.compact(Job(1))
    return index


def test_loaded_model_gives_same_outputs_and_same_file(model, save_and_load, path):
    loaded = save_and_load(model)
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first
    assert repr(loaded) == repr(model)
    assert set(vars(loaded)) == set(model.__getstate__())
    assert_same_outputs(loaded, compact_if_approximate(model))


def test_pickle_and_joblib_memory_map_round_trip(model, path):
    joblib.dump(model, path)
    expected = compact_if_approximate(model)
    assert_same_outputs(pickle.loads(pickle.dumps(model)), expected)
    assert_same_outputs(joblib.load(path, mmap_mode="r"), expected)


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, 1) for name in BUILDERS if name not in NEW_IN_VERSION_2] + [(name, 2) for name in BUILDERS],
)
def test_files_of_every_format_version_give_their_recorded_results(name, version):
    with np.load(get_outputs_path(name, version)) as file:
        expected = dict(file)
    kind = str(expected.pop("kind"))
    cls = getattr(trees if kind in trees.__all__ else fastneighbors, kind)
    actual = collect_outputs(cls.load(FIXTURE_DIRECTORY / f"{name}.v{version}"))
    for key, expected_output in expected.items():
        if expected_output.dtype.kind == "f":  # They were written on another CPU.
            np.testing.assert_allclose(actual[key], expected_output, rtol=1e-9, atol=1e-12, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], expected_output, err_msg=key)


@pytest.mark.parametrize(
    "backend", ["kdtree", fastneighbors.IVF(12, 1), fastneighbors.HNSW(2, 4, 1)], ids=str
)
def test_index_can_be_saved_between_any_updates(backend, save_and_load):
    index = fastneighbors.NeighborIndex(make_numeric_rows(200), backend=backend, n_jobs=1)
    rng = np.random.default_rng(0)
    for n_added, n_removed in [(3, 0), (20, 2), (2, 1), (60, 3), (1, 90), (300, 0), (0, 5)]:
        loaded = save_and_load(index)
        rows = rng.random((n_added, 3)) * 10
        shuffled_ids = rng.permutation(index.ids)
        index = compact_if_approximate(index)
        np.testing.assert_array_equal(loaded.add(rows), index.add(rows))
        for instance in (loaded, index):
            instance.remove(shuffled_ids[:n_removed])
        assert_same_outputs(loaded, index)
    index.remove(index.ids)
    emptied = save_and_load(index)
    assert len(emptied) == 0
    assert emptied.add(make_numeric_rows(2)).tolist() == [586, 587]


@pytest.mark.parametrize(
    ("backend", "metric"), [("ivf", "euclidean"), ("ivf", "inner_product"), ("hnsw", "cosine")]
)
def test_calibration_is_saved_and_continues_after_load(backend, metric, save_and_load):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30_000, 4))
    settings = fastneighbors.HNSW(4, 10) if backend == "hnsw" else backend
    index = fastneighbors.NeighborIndex(X[200:], metric, settings, recall=0.7)
    Q = X[:200]
    index.query(Q, 3)
    loaded = save_and_load(index)
    assert loaded._index.main_searcher.profiles
    np.testing.assert_equal(loaded._index.main_searcher.profiles, index._index.main_searcher.profiles)
    for k in (3, 10, 17):
        np.testing.assert_equal(loaded.query(Q, k), index.query(Q, k))


@pytest.mark.parametrize(
    ("X", "options"),
    [
        (make_numeric_rows(50), {"metric": "minkowski"}),
        (make_numeric_rows(50), {"metric": "minkowski", "p": np.inf}),
        (make_numeric_rows(50), {"metric": "minkowski", "p": 3}),
        (make_numeric_rows(50) * 1e-200, {}),
        (make_numeric_rows(50)[:, :2] / 10, {"metric": "haversine"}),
        (np.ones((5, 3)), {"metric": "mahalanobis"}),
        (pd.DataFrame(make_numeric_rows(50), columns=[7, "a", 2]), {}),
    ],
)
def test_fitted_metric_state_is_saved(X, options, save_and_load):
    index = fastneighbors.NeighborIndex(X, backend="kdtree", **options)
    loaded = save_and_load(index)
    assert loaded._schema == index._schema
    np.testing.assert_equal(loaded.query(X[::2], 3), index.query(X[::2], 3))


def test_removed_rows_are_not_in_an_exact_file(path):
    index = fastneighbors.NeighborIndex(np.vstack([make_numeric_rows(50), [[123.456] * 3]]))
    index.remove([50])
    index.save(path)
    assert np.float64(make_numeric_rows(50)[7, 0]).tobytes() in path.read_bytes()
    assert np.float64(123.456).tobytes() not in path.read_bytes()


CATEGORIES = [
    ["a", "é\0", "$"],
    [b"a", b"\xff", b""],
    [2**70, -1.5, np.inf],
    [Decimal("0.1"), Decimal("2"), Decimal("3")],
    [dt.date(2020, 1, day) for day in (1, 2, 3)],
    pd.date_range("2020-01-01", periods=3, freq="1ns", tz="Europe/Paris"),
    pd.to_timedelta([1, 2, -(10**15)]),
    pd.period_range("2020-01", periods=3, freq="Q"),
    pd.interval_range(0, 3),
    pd.Index([(1, "a"), (2, "b"), (3, "c")], tupleize_cols=False),
]


@pytest.mark.parametrize("categories", CATEGORIES, ids=lambda categories: type(categories[0]).__name__)
def test_categories_and_labels_keep_their_types(categories, save_and_load):
    X = pd.DataFrame({"x": pd.Categorical.from_codes([0, 1, 2] * 4, categories), "z": 1.0})
    y = (
        np.fromiter(X["x"].cat.categories, object)[[1, 0, 1] * 4]
        if categories[0] != 2**70
        else [True, False] * 6
    )
    tree = trees.DecisionTreeClassifier().fit(X, y)
    loaded = save_and_load(tree)
    assert loaded._schema == tree._schema
    assert loaded.classes_.dtype == tree.classes_.dtype
    assert list(map(type, loaded.classes_)) == list(map(type, tree.classes_))
    assert loaded.predict(X).tolist() == tree.predict(X).tolist()


@pytest.mark.parametrize("generator", [np.random.RandomState(1), np.random.default_rng(1)], ids=type)
def test_warm_start_after_load_matches_original_forest(generator, save_and_load):
    options = {"class_weight": {np.str_("low"): np.float32(2)}, "categorical_features": pd.Index(["shop"])}
    forest = trees.RandomForestClassifier(2, warm_start=True, random_state=generator, **options)
    loaded = save_and_load(forest.fit(make_mixed_table(120), make_class_labels(120)))
    for instance in (forest, loaded):
        instance.set_params(n_estimators=4).fit(make_mixed_table(120), make_class_labels(120))
    assert_same_outputs(loaded, forest)
    np.testing.assert_equal(loaded.estimators_samples_, forest.estimators_samples_)


def test_loaded_tree_gives_same_rules_and_shap_values(save_and_load):
    tree = trees.DecisionTreeRegressor(max_depth=4).fit(make_mixed_table(120), make_regression_targets(120))
    loaded = save_and_load(tree)
    assert str(loaded.rules()) == str(tree.rules())
    np.testing.assert_equal(loaded.shap_values(make_mixed_table(9)), tree.shap_values(make_mixed_table(9)))
    for name in ("children_left", "threshold", "impurity", "value", "weighted_n_node_samples"):
        np.testing.assert_equal(getattr(loaded.tree_, name), getattr(tree.tree_, name))


@pytest.mark.parametrize("y", [np.arange(20_000) % 2, np.zeros(3, int)], ids=["chain", "one leaf"])
def test_degenerate_trees_round_trip(y, save_and_load):
    X = np.arange(len(y), dtype=float)[:, None]
    loaded = save_and_load(tree := trees.DecisionTreeClassifier().fit(X, y))
    assert loaded.get_depth() == tree.get_depth() == (len(y) - 1) * y.max()
    np.testing.assert_array_equal(loaded._ensemble.nodes, tree._ensemble.nodes)
    np.testing.assert_array_equal(loaded.predict(X[::50]), y[::50])


def test_partial_fit_after_load_adds_rows_and_categories(save_and_load):
    knn = fastneighbors.KNNClassifier(3).fit(
        make_mixed_table(120), make_class_labels(120), sample_weight=np.arange(120) % 4
    )
    loaded = save_and_load(knn)
    assert str(loaded.validation_curve_) == str(knn.validation_curve_)
    for instance in (knn, loaded):
        instance.partial_fit(make_mixed_table(10, 200).assign(colour="pink"), ["new"] * 10)
    assert_same_outputs(save_and_load(loaded), knn)


def test_partial_fit_after_load_retunes_provisional_parameters(save_and_load):
    loaded = save_and_load(
        knn := fastneighbors.KNNClassifier().partial_fit(make_numeric_rows(6), make_class_labels(6))
    )
    for instance in (knn, loaded):
        instance.partial_fit(make_numeric_rows(120), make_class_labels(120))
    assert_same_outputs(loaded, knn)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (fastneighbors.KNNClassifier(3, weights=lambda distances: distances + 1), "weights"),
        (fastneighbors.KNNClassifier(scoring=lambda model, X, y: model.score(X, y)), "scoring"),
        (fastneighbors.KNeighborsClassifier(weights=np.exp), "weights"),
        (trees.RandomForestClassifier(30, oob_score=lambda y_true, y_pred: 1.0), "oob_score"),
    ],
)
def test_error_for_callable_parameter_names_it(model, name, path):
    with pytest.raises(NotFittedError):
        model.save(path)
    with pytest.raises(ValueError, match=f"parameters.{name}: it holds a function"):
        clone(model).fit(make_numeric_rows(60), make_class_labels(60)).save(path)
    assert not list(path.parent.iterdir())


def test_loaded_rules_display_booleans_as_words(tmp_path):
    tree = trees.DecisionTreeClassifier().fit(pd.DataFrame({"flag": [True, False]}), ["a", "b"])
    tree.save(tmp_path / "tree")
    assert "flag = True" in str(trees.DecisionTreeClassifier.load(tmp_path / "tree").rules())
