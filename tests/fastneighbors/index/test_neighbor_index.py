"""The public interface of `NeighborIndex`, and its input validation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from fastneighbors import Brute, KDTree, NeighborIndex

X = np.random.default_rng(0).standard_normal((50, 4))
each_backend = pytest.mark.parametrize("backend", ["brute", "kdtree", "auto"])


def test_attributes_and_repr():
    index = NeighborIndex(X, backend=Brute())
    assert (len(index), index.backend, index.ids.tolist()) == (50, "brute", list(range(50)))
    assert repr(index) == "NeighborIndex(50 x 4, metric='euclidean', backend='brute')"


@each_backend
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
def test_error_names_row_and_column_of_invalid_value(backend, value):
    invalid_rows = np.zeros((100_000, 4))
    invalid_rows[70_001, 2] = value
    with pytest.raises(ValueError, match=r"X has .* row 70001, column 2"):
        NeighborIndex(invalid_rows, backend=backend)
    with pytest.raises(ValueError, match=r"Q has .* row 70001, column 2"):
        NeighborIndex(X, backend=backend).query(invalid_rows)


@each_backend
def test_error_names_first_invalid_row_although_samples_are_read_first(backend):
    invalid_rows = np.random.default_rng(0).standard_normal((70_000, 17))
    invalid_rows[123:, 4] = np.nan
    with pytest.raises(ValueError, match="row 123, column 4"):
        NeighborIndex(invalid_rows, backend=backend)


@each_backend
def test_errors_state_actual_and_expected_values(backend):
    index = NeighborIndex(X, backend=backend)
    with pytest.raises(ValueError, match=r"3 features.*4 features"):
        index.query(X[:, :3])
    for Q, k, message in [
        (X, 0, "k must be between 1 and 50, got 0: the index has 50 rows"),
        (X, 51, "k must be between 1 and 50, got 51: the index has 50 rows"),
        (None, 50, "k must be between 1 and 49, got 50: the index has 49 other rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            index.query(Q, k)
    with pytest.raises(ValueError, match="k must be an integer"):
        index.query(X, 2.0)


@each_backend
def test_empty_queries_and_single_row_index(backend):
    distances, ids = NeighborIndex(X, backend=backend).query(X[:0], k=3)
    assert (distances.shape, ids.shape, ids.dtype) == ((0, 3), (0, 3), np.int64)
    assert_array_equal(NeighborIndex([[3, 4]], backend=backend).query([[0, 0]], k=1), [[[5]], [[0]]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NeighborIndex(X, metric="cosinus"), "metric must be one of 'euclidean'"),
        (lambda: NeighborIndex(X, backend="ball"), "backend must be 'auto', 'brute'"),
        (lambda: NeighborIndex(X, n_jobs=0), "n_jobs must be"),
        (lambda: NeighborIndex(X[:0], "mahalanobis"), "no rows .* Pass covariance="),
        (lambda: NeighborIndex(X[:, :0]), "0 feature"),
        (lambda: KDTree(leaf_size=0), "leaf_size must be"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    assert_array_equal(NeighborIndex(frame).query(frame[list("dcba")]), NeighborIndex(X).query(X))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            pd.DataFrame({"a": [1, 2], "b": pd.array([1, None], "Int64")}),
            "missing value .* row 1, column 'b'",
        ),
        (
            pd.DataFrame({"a": [1, 2], "b": pd.array([None, True], "boolean")}),
            "missing value .* row 0, column 'b'",
        ),
        (pl.DataFrame({"a": [True, None]}), "missing value .* row 1, column 'a'"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), "missing value .* row 1, column 0"),
        ([[1, None], [2, 3]], "missing value .* row 0, column 1"),
        ([[1, 2], [3, "?"]], "missing value .* row 1, column 1"),
        ([[1, 2], [3, "x"]], "column 1 holds the text 'x'"),
        (pd.DataFrame({"a": [1, 2], "town": ["x", "y"]}), "column 'town' holds the text 'x'"),
        (pd.DataFrame({"when": pd.to_datetime(["2020", "2021"])}), "column 'when' holds dates"),
        (scipy.sparse.eye_array(2), "sparse"),
    ],
)
def test_non_numeric_data_is_rejected(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NeighborIndex(data)
