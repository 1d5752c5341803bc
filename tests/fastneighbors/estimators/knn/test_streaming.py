"""KNN partial_fit with new categories and classes, drifting columns, concurrent calls and interrupts."""

import inspect
import itertools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import KNNClassifier, KNNRegressor
from fastneighbors.estimators.knn import base, streaming, training
from fastneighbors.estimators.knn.streaming import MAX_REFIT_RATIO
from tests.fastneighbors.estimators.knn.tables import make_mixed_table

# Each maps a signal, which is 0 in the first batch, to a column.
LATE_COLUMNS = {
    "constant": lambda signal, rng: 7 + signal,
    "tiny variance": lambda signal, rng: signal + 1e-150 * rng.standard_normal(len(signal)),
    "constant with an outlier": lambda signal, rng: np.r_[40, signal[1:]],
    "missing": lambda signal, rng: np.where(signal == 0, np.nan, signal),
    "constant, then partly missing": lambda signal, rng: np.where(signal > 0, np.nan, 1),
    "boolean": lambda signal, rng: signal > 0,
    "one category": lambda signal, rng: np.select([signal > 0, signal < 0], ["up", "down"], "flat"),
    "one date": lambda signal, rng: np.datetime64("2020-01-01") + (100 * signal).astype("m8[D]"),
}


def make_batch(rng, n_rows, column_type, has_signal=True):
    """Column "early" decides y, and a positive signal in column "late" inverts it."""
    early, noise, signal = rng.standard_normal((3, n_rows))
    signal *= has_signal
    X = pd.DataFrame({"early": early, "noise": noise, "late": LATE_COLUMNS[column_type](signal, rng)})
    return X, ((early > 0) ^ (signal > 0)).astype(int)


@pytest.fixture
def fitted_row_counts(monkeypatch):
    """The number of rows in each call that chooses the settings."""
    row_counts = []

    def record_call(table, *arguments, **options):
        row_counts.append(len(table))
        return training.fit_state(table, *arguments, **options)

    monkeypatch.setattr(base, "fit_state", record_call)
    monkeypatch.setattr(streaming, "fit_state", record_call)
    return row_counts


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("n_initial_rows", [1, 2, 3, 16, 30])
def test_new_categories_and_classes_are_added(n_initial_rows):
    X = pd.DataFrame({"town": [f"town {number}" for number in range(40)], "x": 0.0})
    y = [f"class {40 - number}" for number in range(40)]
    model = KNNClassifier(1, "uniform", "standard").partial_fit(X[:n_initial_rows], y[:n_initial_rows])
    for start in range(n_initial_rows, 40, 3):
        stop = start + 3
        model.partial_fit(X[start:stop], y[start:stop])
        assert model.predict(X[:stop]).tolist() == y[:stop]
    assert model.classes_.tolist() == sorted(y)
    assert model.kneighbors(X, 2)[0][:, 1].min() > 0.5


@pytest.mark.parametrize("labels", [[5, 2, 5, 9, 2, 7, 0, 9], ["b", "a", "b", "bb", "a", "ab", "c", "bb"]])
@pytest.mark.parametrize("dtype", [None, object])
def test_single_row_batches_alternate_between_known_and_new_classes(labels, dtype):
    model = KNNClassifier(1, "uniform", None)
    for position, label in enumerate(labels):
        model.partial_fit([[position]], np.array([label], dtype))
    assert model.classes_.tolist() == sorted(set(labels))
    assert model.predict(np.arange(len(labels))[:, None]).tolist() == labels


def test_batches_equal_one_fit_at_fixed_settings_and_an_invalid_batch_changes_nothing():
    rng = np.random.default_rng(0)
    X = rng.random((300, 3))
    y = rng.integers(0, 3, 300)
    weights = rng.integers(0, 3, 300)
    weights[:100] = 1
    reference = KNNClassifier(7, "distance", None, class_weight="balanced").fit(X, y, weights)
    model = KNNClassifier(7, "distance", None, class_weight="balanced").fit(X[:100], y[:100])
    model.partial_fit(X[100:], y[100:], sample_weight=weights[100:])
    for invalid_X, invalid_y in [(X[:2] * np.inf, y[:2]), (X[:2], ["a", "b"]), (X[:2], y[:3])]:
        with pytest.raises(ValueError, match=r"infinite|mixes|rows"):
            model.partial_fit(invalid_X, invalid_y)
    assert_allclose(model.predict_proba(X + 0.01), reference.predict_proba(X + 0.01))
    assert_array_equal(model.kneighbors(X + 0.01), reference.kneighbors(X + 0.01))


@pytest.mark.parametrize("missing_value", [None, np.nan])
@pytest.mark.parametrize(
    ("values", "categorical_features"),
    [(list("abc"), None), ([5, 6, 7], None), ([5, 6, 7], ["late"]), (pd.date_range("2020", periods=3), None)],
)
def test_all_missing_column_takes_its_type_from_later_rows(
    missing_value, values, categorical_features, tmp_path
):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, 200)
    X = pd.DataFrame({"noise": rng.random(200), "late": np.take(values, y)})
    X_missing = X.assign(late=missing_value)
    model = KNNClassifier(categorical_features=categorical_features).fit(X_missing[:60], y[:60])
    model.save(tmp_path / "model")
    model = KNNClassifier.load(tmp_path / "model")
    assert_array_equal(model.kneighbors(X)[1], model.kneighbors(X_missing)[1])
    model.partial_fit(X[60:], y[60:])
    reference = KNNClassifier(categorical_features=categorical_features).fit(X.assign(late=X["late"][60:]), y)
    assert_allclose(model.kneighbors(X)[0], reference.kneighbors(X)[0])
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize("batch_size", [7, 100])
def test_stream_that_starts_with_one_class_is_refitted(batch_size):
    X, y = make_mixed_table(600)
    X_test, y_test = make_mixed_table(300, seed=1)
    model = KNNClassifier()
    for rows in np.array_split(np.argsort(y), 600 // batch_size):
        model.partial_fit(X.iloc[rows], y[rows], classes=[False, True])
        assert model.predict_proba(X_test[:1]).shape == (1, 2)
    assert model.score(X_test, y_test) > 0.93
    assert not model.kneighbors(X, 1)[0].any()


@pytest.mark.parametrize("column_type", LATE_COLUMNS)
@pytest.mark.parametrize(
    ("estimator_class", "first_method"),
    [(KNNClassifier, "partial_fit"), (KNNClassifier, "fit"), (KNNRegressor, "partial_fit")],
)
def test_column_that_varies_only_later_is_used(estimator_class, first_method, column_type):
    rng = np.random.default_rng(0)
    batches = [make_batch(rng, 200, column_type, has_signal=False)]
    batches += [make_batch(rng, 200, column_type) for _ in range(2)]
    X_test, y_test = make_batch(rng, 500, column_type)
    model = getattr(estimator_class(), first_method)(*batches[0])
    for X, y in batches[1:]:
        model.partial_fit(X, y)
    tables, targets = zip(*batches, strict=True)
    reference = estimator_class().fit(pd.concat(tables), np.concatenate(targets))
    assert model.score(X_test, y_test) > max(0.7, reference.score(X_test, y_test) - 0.05)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, np.asarray])
def test_small_batches_after_a_large_constant_batch_and_a_reload(convert, tmp_path):
    rng = np.random.default_rng(0)
    X, y = make_batch(rng, 1000, "constant", has_signal=False)
    model = KNNClassifier().partial_fit(convert(X), y)
    for batch_size in (1, 49, 50):
        model.save(tmp_path / "model")
        X, y = make_batch(rng, batch_size, "constant")
        model = KNNClassifier.load(tmp_path / "model").partial_fit(convert(X), y)
    X_test, y_test = make_batch(rng, 500, "constant")
    assert model.score(convert(X_test), y_test) > 0.9


def test_mahalanobis_regains_a_direction_that_was_constant():
    rng = np.random.default_rng(0)
    model = KNNClassifier(5, "uniform", None, "mahalanobis")
    model.partial_fit(*make_batch(rng, 200, "constant", has_signal=False))
    model.partial_fit(*make_batch(rng, 600, "constant"))
    assert model.score(*make_batch(rng, 500, "constant")) > 0.85


def test_stationary_stream_is_never_refitted(fitted_row_counts):
    rng = np.random.default_rng(0)
    model = KNNClassifier()
    for _ in range(10):
        model.partial_fit(*make_batch(rng, 200, "one category"))
    assert fitted_row_counts == [200]


@pytest.mark.parametrize("initial_value", [0.0, np.nan])
def test_refit_work_is_linear_when_every_batch_varies_a_new_column(initial_value, fitted_row_counts):
    rng = np.random.default_rng(0)
    n_columns = 60
    X = np.full((100, n_columns), initial_value)
    X[:, 0] = rng.standard_normal(100)
    model = KNNRegressor(3, "uniform", "standard").partial_fit(X, X[:, 0])
    for column in range(1, n_columns):
        batch = X[:2].copy()
        batch[:, column] = [1, 2]
        model.partial_fit(batch, batch[:, 0])
    assert MAX_REFIT_RATIO < len(fitted_row_counts) < n_columns / 2
    assert sum(fitted_row_counts[1:]) <= MAX_REFIT_RATIO * model.n_samples_fit_


def test_column_typed_while_a_refit_is_deferred_does_not_distort_distances(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_REFIT_RATIO", 0)
    X = pd.DataFrame({"x": np.arange(100.0), "day": None})
    later = pd.DataFrame({"x": [0.0, 50.0], "day": pd.to_datetime(["2020-01-01", "2024-01-01"])})
    model = KNNRegressor(1, "uniform", None).fit(X, X["x"]).partial_fit(later, later["x"])
    assert_allclose(model.kneighbors(later.assign(day=later["day"].to_numpy()[::-1]))[0], 0)


@pytest.mark.usefixtures("frequent_thread_switches")
@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNNRegressor])
def test_concurrent_calls_keep_every_row_from_the_first_call_on(estimator_class):
    X = np.random.default_rng(0).standard_normal((4000, 3))
    y = (X[:, 0] > 0).astype(int)
    model = estimator_class(1, "uniform", "standard")
    barrier = threading.Barrier(4)

    def add_batches(rows):
        barrier.wait(timeout=60)
        for batch in np.split(rows, 10):
            model.partial_fit(X[batch], y[batch])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_batches, np.split(np.arange(4000), 4)))
    assert model.n_samples_fit_ == 4000
    assert not model.kneighbors(X)[0].any()
    assert_array_equal(model.predict(X), y)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "kneighbors", "explain"])
def test_reader_sees_one_state_when_partial_fit_finishes_during_its_call(method, monkeypatch):
    # The refit turns the all-missing column into categories, which the old schema does not encode.
    X = pd.DataFrame({"x": np.arange(60.0), "color": None})
    later = pd.DataFrame({"x": np.arange(60.0), "color": ["red", "blue"] * 30})
    model = KNNClassifier(1, "uniform", "standard").fit(X, np.arange(60) % 2)
    expected = pickle.dumps(getattr(model, method)(later))
    read_table = KNNClassifier._read_table

    def read_table_then_update(self, data):
        table = read_table(self, data)
        model.partial_fit(later, np.full(60, 2))
        return table

    monkeypatch.setattr(KNNClassifier, "_read_table", read_table_then_update)
    assert pickle.dumps(getattr(model, method)(later)) == expected
    assert model.n_samples_fit_ == 120


@pytest.mark.parametrize(("has_signal", "n_rows"), [(False, 3), (False, 300), (True, 40)])
def test_interrupted_partial_fit_leaves_the_model_unchanged(has_signal, n_rows):
    rng = np.random.default_rng(0)
    model = KNNClassifier(3, scale="standard", n_jobs=1)
    for n_initial_rows in (200, 2):
        model.partial_fit(*make_batch(rng, n_initial_rows, "one category", has_signal=False))
    X, y = make_batch(rng, n_rows, "one category", has_signal)
    # This also compiles the kernels, which must not be interrupted.
    expected = pickle.loads(pickle.dumps(model)).partial_fit(X, y).kneighbors(X)
    neighbors_before = model.kneighbors(X)

    def interrupt_at_call(frame, event, argument):
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        is_package_function = frame.f_globals.get("__name__", "").startswith("fastneighbors.")
        if is_package_function and not is_generator and next(call_counter) == 0:
            raise KeyboardInterrupt

    for n_calls_before_interrupt in itertools.count(0, 11):
        call_counter = itertools.count(-n_calls_before_interrupt)
        previous_tracer = sys.gettrace()
        sys.settrace(interrupt_at_call)
        try:
            model.partial_fit(X, y)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_tracer)
        assert model.n_samples_fit_ == 202
        assert_array_equal(model.kneighbors(X), neighbors_before)
    assert n_calls_before_interrupt > 20
    assert_array_equal(model.kneighbors(X), expected)
