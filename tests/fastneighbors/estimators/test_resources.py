"""The memory that the neighbor estimators allocate, and the training data that they retain."""

import pickle
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fastneighbors import KNeighborsClassifier, KNNClassifier, KNNRegressor


def serialize_model(model, path):
    """Return the bytes of the model's pickle and of every member of its file."""
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        return pickle.dumps(model) + b"".join(map(archive.read, archive.namelist()))


def make_customers(n_rows, start=0):
    rng = np.random.default_rng(start)
    X = pd.DataFrame({"x": rng.standard_normal(n_rows), "plan": rng.choice(["free", "paid"], n_rows)})
    X["email"] = [f"user{number}@example.com" for number in range(start, start + n_rows)]
    return X, (X["x"] + (X["plan"] == "paid") > 0.5).to_numpy()


@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNNRegressor])
@pytest.mark.parametrize("first_method", ["fit", "partial_fit"])
def test_ignored_identifier_column_is_not_stored(estimator_class, first_method, tmp_path):
    model = getattr(estimator_class(), first_method)(*make_customers(400))
    assert model._get_used_columns().tolist() == [True, True, False]
    assert b"example.com" not in serialize_model(model, tmp_path / "model")
    model = estimator_class.load(tmp_path / "model").partial_fit(*make_customers(50, 400))
    X, _ = make_customers(100, 450)
    model.partial_fit(X.assign(x=10 * X["x"]), X["x"] > 0)  # The larger variance causes a refit.
    assert b"example.com" not in serialize_model(model, tmp_path / "model")
    assert model.score(*make_customers(200, 1000)) > 0.8


def test_rows_of_weight_zero_leave_no_value_category_or_label(tmp_path):
    secret_value = 0.123456789
    X = pd.DataFrame(
        {
            "x": [secret_value, 1, 2, secret_value, 4, 5],
            "town": ["a secret", "Ayr", "Cork", "another secret", "bath", "Ayr"],
            "note": ["secret note", None, None, "secret note", None, None],
        },
        index=["secret 0", "b", "c", "secret 3", "e", "f"],
    )
    weights = np.array([0, 1, 1, 0, 1, 1])
    model = KNNRegressor(1, "uniform", None).fit(X[:3], X["x"][:3], weights[:3])
    model.partial_fit(X[3:], X["x"][3:], sample_weight=weights[3:])
    contents = serialize_model(model, tmp_path / "model")
    assert b"Cork" in contents
    assert b"secret" not in contents
    assert np.float64(secret_value).tobytes() not in contents
    reference = KNNRegressor(1, "uniform", None).fit(X[weights > 0], X["x"][weights > 0])
    assert_allclose(model.kneighbors(X[weights > 0], 4)[0], reference.kneighbors(X[weights > 0], 4)[0])


def test_fit_on_varied_numeric_columns_stores_the_rows_once():
    X = np.random.default_rng(0).standard_normal((300, 4))
    assert KNNRegressor().fit(X, X[:, 0])._state.raw_batches == ()


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("model", [KNNClassifier(), KNeighborsClassifier()], ids=repr)
def test_many_classes_do_not_allocate_rows_times_classes(model):
    X = np.random.default_rng(0).standard_normal((8000, 2))
    y = np.arange(8000) // 2
    model.fit(X[:500], y[:500]).predict(X[:500])  # Loading the kernels allocates too.
    tracemalloc.start()
    try:
        model.fit(X, y).predict(X)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * 8000 * 4000 / 2


@pytest.mark.parametrize(
    ("estimator_class", "method", "remedy"),
    [
        (KNNClassifier, "predict_proba", "rows in X"),
        (KNeighborsClassifier, "predict_proba", "rows in X"),
        (KNNClassifier, "explain", "n_neighbors"),
        (KNNClassifier, "kneighbors", "n_neighbors"),
        (KNeighborsClassifier, "kneighbors", "n_neighbors"),
        (KNeighborsClassifier, "kneighbors_graph", "n_neighbors"),
    ],
)
def test_output_larger_than_memory_is_rejected(estimator_class, method, remedy, monkeypatch):
    X = np.random.default_rng(0).standard_normal((1000, 2))
    model = estimator_class(300).fit(X, np.arange(1000) % 300)
    monkeypatch.setattr("fastneighbors.core.memory.get_physical_memory", lambda: 10**6)
    with pytest.raises(MemoryError, match=f"1,000 .* GB .* Lower .*{remedy}"):
        getattr(model, method)(X)
    getattr(model, method)(X[:10])


@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNeighborsClassifier])
def test_n_neighbors_beyond_int64_is_rejected(estimator_class):
    with pytest.raises(ValueError, match=str(2**63)):
        estimator_class(2**63).fit(np.eye(4), [0, 1, 0, 1]).predict(np.eye(4))
