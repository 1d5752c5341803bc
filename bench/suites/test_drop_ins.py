"""The drop-in neighbor classes against scikit-learn's, with equal settings, on many input formats."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import sklearn.neighbors

import fastneighbors
from bench import generated
from bench.rivals import N_THREADS, OURS

MODULES = {OURS: fastneighbors, "scikit-learn": sklearn.neighbors}
INPUT_FORMATS = {
    "float32": lambda X: X,
    "float64": lambda X: X.astype(np.float64),
    "Fortran order": lambda X: np.asfortranarray(X, np.float64),
    "integers": lambda X: np.rint(10 * X).astype(np.int64),
    "lists": lambda X: X.tolist(),
    "pandas": lambda X: pd.DataFrame(X).rename(columns=str),
    "polars": pl.DataFrame,
    "pyarrow": lambda X: pa.table(dict(zip(map(str, range(X.shape[1])), X.T, strict=True))),
    "sparse": lambda X: scipy.sparse.csr_matrix(X * (X > 1.5)),
    "word counts": lambda X: generated.make_word_counts(len(X), 50_000, seed=len(X)),
    "correlated": lambda X: np.sin(X[:, :4] @ np.random.default_rng(0).standard_normal((4, 150), np.float32)),
    "sorted rows": lambda X: X[X[:, 1].argsort()],
    "each row 20 times": lambda X: X[np.arange(len(X)) // 20],
}
OPERATIONS = {
    "predict": lambda module, X, y, queries, **params: (
        module.KNeighborsClassifier(**params).fit(X, y % 2).predict(queries)
    ),
    "predict_proba, 300 classes": lambda module, X, y, queries, **params: (
        module.KNeighborsClassifier(**params).fit(X, y).predict_proba(queries)
    ),
    "predict, k=200, by distance": lambda module, X, y, queries, **params: (
        module.KNeighborsRegressor(200, weights="distance", **params).fit(X, y).predict(queries)
    ),
    "predict, 8 outputs": lambda module, X, y, queries, **params: (
        module.KNeighborsRegressor(**params).fit(X, y[:, None] * np.arange(8.0)).predict(queries)
    ),
    "transform": lambda module, X, y, queries, **params: (
        module.KNeighborsTransformer(**params).fit(X).transform(queries).sum(axis=1)
    ),
    "kneighbors_graph": lambda module, X, y, queries, **params: (
        module.NearestNeighbors(**params).fit(X).kneighbors_graph(queries, mode="distance").sum(axis=1)
    ),
}
DEFAULT_SHAPE = (30_000, 20)
SHAPES = [(3000, 2000), DEFAULT_SHAPE, (30_000, 200), (50_000, 4), (300_000, 5)]
CASES = [
    *((shape, "float32", "predict") for shape in SHAPES),
    *(
        (DEFAULT_SHAPE, input_format, "predict")
        for input_format in INPUT_FORMATS
        if input_format != "float32"
    ),
    *((DEFAULT_SHAPE, "float64", operation) for operation in OPERATIONS if operation != "predict"),
]


@cache
def make_inputs(shape, input_format):
    """Return `X`, labels from 300 classes, and one query for every ten rows."""
    n_rows, n_columns = shape
    X = generated.make_table(n_rows, n_columns, seed=0)[0]
    queries = generated.make_table(n_rows // 10, n_columns, seed=1)[0]
    y = np.random.default_rng(0).integers(300, size=n_rows)
    if input_format == "each row 20 times":
        y = y[np.arange(n_rows) // 20]
    convert = INPUT_FORMATS[input_format]
    return convert(X), y, convert(queries)


@cache
def compute_expected(shape, input_format, operation):
    return OPERATIONS[operation](sklearn.neighbors, *make_inputs(shape, input_format))


@pytest.mark.parametrize("library", MODULES)
@pytest.mark.parametrize(("shape", "input_format", "operation"), CASES)
def test_fit_and_query(run_timed, record_measurement, shape, input_format, operation, library):
    X, y, queries = make_inputs(shape, input_format)
    case = f"fit and {operation}, {input_format}, {shape[0]:,} x {np.shape(X)[1]:,}"
    is_small = shape[0] <= 3000
    n_jobs = None if is_small and library != OURS else N_THREADS  # Threads slow scikit-learn on small tables.
    output = run_timed(
        case,
        lambda: OPERATIONS[operation](MODULES[library], X, y, queries, n_jobs=n_jobs),
        9 if is_small else 3,
    )
    is_close = np.isclose(output, compute_expected(shape, input_format, operation), rtol=1e-3)
    assert is_close.reshape(len(output), -1).all(axis=1).mean() > 0.9  # The libraries break ties differently.
    record_measurement(case, library)


@pytest.mark.parametrize("library", MODULES)
def test_k_larger_than_clusters(run_timed, record_measurement, library):
    """A KD-tree is fast on these rows for a small k, but visits every leaf for k=50."""
    X, queries = np.split(generated.make_near_duplicates(22_000, 100), [20_000])
    expected = sklearn.neighbors.NearestNeighbors().fit(X).kneighbors(queries, 50)[0]
    case = "fit and search clusters of 30, k=50, 20,000 x 100"
    cls = MODULES[library].NearestNeighbors
    distances, _ = run_timed(case, lambda: cls(n_jobs=N_THREADS).fit(X).kneighbors(queries, 50), 3)
    np.testing.assert_allclose(distances[:, -1], expected[:, -1], rtol=1e-3)
    record_measurement(case, library)
