"""Every container of a table gives the rows that the equivalent matrix gives."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_array_equal
from sklearn.base import clone

from fastneighbors import KNeighborsClassifier, KNNClassifier, NeighborIndex
from fastneighbors.core.data.conversion import as_array
from fastneighbors.core.data.sources import find_column_indices
from fastneighbors.core.data.validation import ANY_COLUMNS, read_matching_table, read_training_table
from trees import DecisionTreeClassifier, RandomForestClassifier, permutation_importance
from trees.permutation.native_table import NativeTable

X = np.random.default_rng(0).normal(size=(60, 3))
y = (X[:, 0] > 0).astype(int)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])

LABELED_CONTAINERS = {
    "dict of lists": lambda frame: frame.to_dict("list"),
    "dict of arrays": lambda frame: {label: column.to_numpy() for label, column in frame.items()},
    "dict of series": lambda frame: dict(frame.items()),
    "dict of Arrow arrays": lambda frame: {label: pa.array(column) for label, column in frame.items()},
    "list of dicts": lambda frame: frame.to_dict("records"),
    "record array": lambda frame: frame.to_records(index=False),
    "DataArray": xr.DataArray,
    "Dataset": xr.Dataset,
}
VECTOR_COLUMNS = {
    "pandas arrays": lambda rows: pd.Series([None if row is None else np.array(row) for row in rows]),
    "pandas lists": pd.Series,
    "pandas Arrow": lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
    "polars List": pl.Series,
    "polars Array": lambda rows: pl.Series(rows, dtype=pl.Array(pl.Float64, len(rows[-1]))),
    "Arrow list": lambda rows: pa.chunked_array([pa.array([rows[-1], *rows])[1:]]),
    "Arrow fixed size": lambda rows: pa.array(rows, pa.list_(pa.float64(), len(rows[-1]))),
}


@pytest.fixture(
    params=[
        DecisionTreeClassifier(random_state=0),
        RandomForestClassifier(5, random_state=0),
        KNNClassifier(3),
        KNeighborsClassifier(3),
    ],
    ids=lambda model: type(model).__name__,
)
def model(request):
    return clone(request.param)


def make_frame(columns):
    """Return a frame of the library that the last column belongs to."""
    library = type(list(columns.values())[-1]).__module__.partition(".")[0]
    return {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}[library](columns)


def read_rows(data, schema=None):
    if schema is None:
        return read_training_table(data, ANY_COLUMNS).read_rows(slice(None))
    return read_matching_table(data, ANY_COLUMNS, schema, "model").read_rows(slice(None))


@pytest.mark.parametrize("convert", LABELED_CONTAINERS.values(), ids=LABELED_CONTAINERS)
def test_labeled_container_equals_frame_at_fit_and_predict(model, convert):
    expected = clone(model).fit(X, y).predict_proba(X)
    model.fit(convert(FRAME), y)
    reordered = convert(FRAME.assign(extra=1.0)[["c", "extra", "a", "b"]])
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert_array_equal(model.predict_proba(reordered), expected)
    assert_array_equal(model.predict_proba(FRAME.iloc[3].to_dict()), expected[[3]])
    indices, n_columns = find_column_indices(reordered, model._schema)
    assert (indices.tolist(), n_columns) == ([2, 3, 0], 4)


@pytest.mark.parametrize("convert", LABELED_CONTAINERS.values(), ids=LABELED_CONTAINERS)
def test_index_reads_labeled_container(convert):
    index = NeighborIndex(convert(FRAME[:50]))
    index.add(convert(FRAME[50:][["b", "c", "a"]]))
    assert_array_equal(index.query(convert(FRAME[["c", "b", "a"]]), 3), NeighborIndex(X).query(X, 3))


@pytest.mark.parametrize("name", ["dict of lists", "dict of series", "list of dicts", "record array"])
def test_mixed_columns_have_the_encodings_of_the_frame(name):
    frame = pd.DataFrame(
        {
            "postal_code": ["0101", "0202", "0101"],
            "flag": [True, False, True],
            "day": pd.to_datetime(["2024-01-01", None, "2024-03-01"]),
            "size": [1.5, np.nan, 3.0],
        }
    )
    data = LABELED_CONTAINERS[name](frame)
    schema = read_training_table(frame, ANY_COLUMNS).schema
    assert read_training_table(data, ANY_COLUMNS).schema == schema
    assert_array_equal(read_rows(data), read_rows(frame))
    assert_array_equal(read_rows(frame.to_dict("records")[1], schema), read_rows(frame)[[1]])


def test_labeled_rows_are_matched_by_label():
    schema = read_training_table(FRAME, ANY_COLUMNS).schema
    reordered = FRAME[["c", "a", "b"]]
    assert_array_equal(read_rows(list(reordered.itertuples()), schema), X)
    assert_array_equal(read_rows(reordered.to_records()[0], schema), X[:1])
    with pytest.raises(ValueError, match=r"pass \[X\] if it is one row"):
        read_rows(reordered.iloc[0], schema)
    assert_array_equal(read_rows([reordered.iloc[0]], schema), X[:1])
    windows = [FRAME["a"][start : start + 3] for start in range(2)]
    assert_array_equal(read_rows(windows, schema), [X[:3, 0], X[1:4, 0]])


def test_records_are_matched_row_by_row():
    schema = read_training_table(FRAME, ANY_COLUMNS).schema
    records = [{"a": 1, "b": 2, "c": 3}, {"C": 6, "A": 4, "b": 5, "tags": ["x"]}, {"a": 7, "c": 9}]
    assert_array_equal(read_rows(records, schema), [[1, 2, 3], [4, 5, 6], [7, np.nan, 9]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1, 2], "b": [1]}, "'a' has 2 values and 'b' has 1"),
        ({"a": [1, 2], "b": 1}, "both sequences and scalars, such as 'b'"),
        ([{"a": 1}, [2]], "row 1 has type list"),
        ({}, "0 feature"),
        (pl.DataFrame({"v": [[1.0], [1.0, 2.0]]}), "'v' holds nested values of lengths from 1 to 2"),
        ({"v": [[1.0], [2.0]], "v[0]": [1, 2]}, "more than one column"),
    ],
)
def test_malformed_container_is_rejected(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_training_table(data, ANY_COLUMNS)


def test_dask_backed_data_array_is_read_eagerly(model):
    assert_array_equal(model.fit(X, y).predict(xr.DataArray(X).chunk(20)), model.predict(X), strict=True)


def test_reshape_in_error_for_3d_array_works():
    images = X.reshape(15, 2, 6)
    with pytest.raises(ValueError, match=r"numpy.asarray\(X\).reshape\(len\(X\), -1\)"):
        NeighborIndex(images)
    assert len(NeighborIndex(np.asarray(images).reshape(len(images), -1))) == 15


@pytest.mark.parametrize("convert", VECTOR_COLUMNS.values(), ids=VECTOR_COLUMNS)
def test_index_reads_vector_column(convert):
    column = convert(X.tolist())
    frame = make_frame({"doc_id": np.arange(60), "emb": column})
    expected = NeighborIndex(X).query(X, 3)
    assert_array_equal(NeighborIndex(column).query(column, 3), expected)
    with pytest.raises(ValueError, match=r"id column 'doc_id' .* Select only \['emb'\]"):
        NeighborIndex(frame)
    index = NeighborIndex(make_frame({"emb": column}))
    for queries in (frame, column, X):
        assert_array_equal(index.query(queries, 3), expected)
    assert_array_equal(index.query({"doc_id": 7, "emb": X[0]}, 3)[1], expected[1][:1])
    with pytest.raises(ValueError, match="length 6, but in training their length was 3"):
        index.query(make_frame({"emb": convert(np.hstack([X, X]).tolist())}))


@pytest.mark.parametrize("convert", VECTOR_COLUMNS.values(), ids=VECTOR_COLUMNS)
def test_vector_column_is_expanded_beside_other_columns(convert):
    frame = make_frame({"age": [5, 6, 7], "emb": convert([None, [1.0, 2.0], [3.0, 4.0]])})
    expected = [[5, np.nan, np.nan], [6, 1, 2], [7, 3, 4]]
    schema = read_training_table(frame, ANY_COLUMNS).schema
    assert schema.names == ("age", "emb[0]", "emb[1]")
    assert_array_equal(read_rows(frame), expected)
    assert_array_equal(read_rows(frame[:1], schema), expected[:1])
    assert_array_equal(read_rows({"emb": None, "age": 5, "tags": [[1], []]}, schema), expected[:1])
    assert len(read_matching_table(frame[:0], ANY_COLUMNS, schema, "model")) == 0


def test_permutation_importance_reads_dicts_and_vector_columns(model):
    options = {"n_repeats": 2, "random_state": 0}
    expected = permutation_importance(model.fit(X, y), X, y, **options).importances
    for data in (FRAME.to_dict("records"), pl.DataFrame({"a": X[:, 0], "emb": X[:, 1:]})):
        result = permutation_importance(model.fit(data, y), data, y, **options)
        assert result.names == model.feature_names_in_.tolist()
        assert_array_equal(result.importances, expected)


@pytest.mark.parametrize("dtypes", [["float64"] * 3, ["bool"] * 3, ["float32", "int64", "bool"]])
def test_sparse_frame_is_read_as_sparse_matrix(dtypes):
    dense = (FRAME.where(FRAME > 1, 0)).astype(dict(zip(FRAME, dtypes, strict=True)))
    sparse = dense.astype({label: pd.SparseDtype(each, each.type(0)) for label, each in dense.dtypes.items()})
    table = read_training_table(sparse, ANY_COLUMNS)
    assert table.is_sparse
    assert_array_equal(table.read_rows(slice(None)), dense.to_numpy(float))
    assert_array_equal(read_rows(sparse[["c", "a", "b"]], table.schema), dense.to_numpy(float))
    assert_array_equal(NeighborIndex(sparse).query(sparse, 2), NeighborIndex(dense).query(dense, 2))


@pytest.mark.parametrize("fill_value", [np.nan, 1.0])
def test_nonzero_fill_value_of_sparse_frame_is_kept(fill_value):
    dense = FRAME.where(FRAME > 0, fill_value)
    assert_array_equal(read_rows(dense.astype(pd.SparseDtype(float, fill_value))), dense)


def test_estimators_read_sparse_frame(model):
    matrix = scipy.sparse.csr_array(np.where(X > 0, X, 0))
    frame = pd.DataFrame.sparse.from_spmatrix(matrix)
    assert_array_equal(model.fit(frame, y).predict(frame), clone(model).fit(matrix, y).predict(matrix))


@pytest.mark.parametrize("label", ["^a.*$", "*", "^z$"])
def test_polars_column_label_is_not_a_pattern(label):
    frame = pl.DataFrame({label: ["u", "v", None], "ab": [1, 2, 3]})
    schema = read_training_table(frame, ANY_COLUMNS).schema
    expected = np.array([[0, 1], [1, 2], [np.nan, 3]])
    assert_array_equal(read_rows(frame[:, ::-1], schema), expected)
    shuffled = NativeTable(frame).permute_columns(np.array([0]), np.array([2, 0, 1]))
    assert shuffled.rows() == [(None, 1), ("u", 2), ("v", 3)]


@pytest.mark.parametrize("sign", [1, -1])
def test_long_list_becomes_objects_only_if_an_integer_would_be_rounded(sign):
    rows = [[np.nan, 1e300]] + [[1, 0.5]] * 5000
    assert as_array(rows, "X").dtype == np.float64
    assert as_array([*rows[1:], [sign * (2**53 + 1), np.nan]], "X")[-1, 0] == sign * (2**53 + 1)


@pytest.mark.parametrize("first_id", [2**62, -(2**62), 2**63])
@pytest.mark.parametrize("other", [0.5, None, -1])
@pytest.mark.parametrize("container", ["rows", "records", "columns", "masked"])
def test_large_integer_ids_stay_exact(first_id, other, container):
    ids = [first_id + offset for offset in range(4)]
    rows = [[value, other] for value in ids] + [[np.nan, other]]
    data = {
        "rows": rows,
        "records": [dict(enumerate(row)) for row in rows],
        "columns": dict(enumerate(map(list, zip(*rows, strict=True)))),
        "masked": np.ma.masked_array([*ids, ids[0]], [0, 0, 0, 0, 1])[:, None],
    }[container]
    table = read_training_table(data, ANY_COLUMNS, [0])
    assert_array_equal(table.read_rows(slice(None))[:, 0], [0, 1, 2, 3, np.nan])
    assert_array_equal(read_rows(data, table.schema)[:, 0], [0, 1, 2, 3, np.nan])


def test_dict_of_series_with_different_indexes_is_rejected():
    columns = {"a": FRAME["a"], "b": FRAME["b"].sort_values()}
    with pytest.raises(ValueError, match=r"'a' and 'b' of X have different indexes. Pass pandas.DataFrame"):
        read_rows(columns)
    assert_array_equal(read_rows(pd.DataFrame(columns)), X[:, :2])


@pytest.mark.parametrize(
    "list_rows",
    [lambda frame: list(frame.itertuples(index=False)), lambda frame: [row for _, row in frame.iterrows()]],
    ids=["named tuples", "series"],
)
def test_labeled_rows_are_never_matched_by_position(list_rows):
    schema = read_training_table(list_rows(FRAME), ANY_COLUMNS).schema
    assert schema.names == ("a", "b", "c")
    assert_array_equal(read_rows(FRAME[["c", "a", "b"]], schema), X)
    with pytest.raises(ValueError, match=r"lacks columns .*'b'"):
        read_rows(list_rows(FRAME.rename(columns={"b": "d"})), schema)
