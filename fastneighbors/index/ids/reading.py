"""Conversion of the containers in which users pass ids."""

from collections import UserList, deque
from collections.abc import Iterator, KeysView, Mapping, Set, ValuesView
from typing import Any, NoReturn

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.reading import is_missing
from fastneighbors.core.data.conversion import as_array, as_series
from fastneighbors.core.parameters import is_integer

# A flat int64 or uint64 array, or a list of strings. No ids at all may take any of these forms.
type IdValues = Array | list[str]

# NumPy would convert the items of these to one type, such as 1 to "1", or would not iterate over them.
_ORDERED_CONTAINERS = list | tuple | deque | UserList | Iterator | ValuesView
_INT64 = np.iinfo(np.int64)
_UINT64 = np.iinfo(np.uint64)


def collect_ids(ids: Any, parameter_name: str) -> Array | list[Any]:
    """Return one id or any container of ids as an array or a list. The items are not validated."""
    if type(ids) is list or type(ids) is np.ndarray:
        return ids
    if isinstance(ids, str | int):
        return [ids]
    if isinstance(ids, Mapping) and any(value is False or value is np.False_ for value in ids.values()):
        raise ValueError(
            f"{parameter_name} has a mapping to booleans, whose keys would all count as ids. Pass "
            "[key for key, is_selected in mapping.items() if is_selected]."
        )
    if isinstance(ids, _ORDERED_CONTAINERS | Set | Mapping):
        return list(ids)
    if isinstance(ids, range) and max(abs(ids.start), abs(ids.stop)) <= _INT64.max // 2:
        return np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)
    if isinstance(ids, range):
        return list(ids)
    return as_array(ids, parameter_name)


def read_ids(ids: Any, parameter_name: str) -> IdValues:
    """Return `ids` flattened, after checking that all are 64-bit integers or all are strings."""
    values = collect_ids(ids, parameter_name)
    if isinstance(values, np.ndarray):
        if values.dtype.kind in "iu":
            is_uint64 = values.dtype.kind == "u" and values.itemsize == 8
            return values.astype(np.uint64 if is_uint64 else np.int64, copy=False).ravel()
        # `tolist` would convert times in nanoseconds to integers.
        values = list(values.ravel()) if values.dtype.kind in "mM" else values.ravel().tolist()
    item_types = set(map(type, values))
    if all(issubclass(item_type, str) for item_type in item_types):
        return values
    if item_types == {int}:
        return _convert_integers(values, parameter_name)
    if item_types <= {list, np.ndarray}:  # such as the ids of `query`, after `tolist`
        return read_ids([item for row in values for item in list_ids(row, parameter_name)], parameter_name)
    if all(map(is_integer, values)):
        return _convert_integers(list(map(int, values)), parameter_name)
    _raise_invalid_id(values, parameter_name)


def check_ordered(ids: Any) -> Any:
    """Return the parameter `ids`, which must be a container that has an order."""
    if isinstance(ids, Set) and not isinstance(ids, KeysView) and len(ids) > 1:
        raise ValueError(
            f"ids is a {type(ids).__name__}, which has no order, so it cannot be matched with rows. "
            "Pass a list."
        )
    return ids


def read_row_ids(ids: Any, n_rows: int) -> IdValues:
    """Return the parameter `ids`, which must hold one id for each of the `n_rows` rows of X."""
    if isinstance(ids, Mapping):
        raise ValueError(
            f"ids is a {type(ids).__name__}, so either its keys or its values could be the ids. Pass a list "
            "in the order of the rows of X."
        )
    values = read_ids(check_ordered(ids), "ids")
    if len(values) != n_rows:
        raise ValueError(f"ids must have one id for each of the {n_rows} rows of X, but has {len(values)}.")
    return values


def list_ids(ids: Any, parameter_name: str) -> list[Any]:
    """Return `collect_ids` as a list."""
    values = collect_ids(ids, parameter_name)
    return values if isinstance(values, list) else values.ravel().tolist()


def read_excluded_ids(exclude: Any, n_queries: int) -> tuple[list[Any], Array]:
    """Return the concatenation of the collections in `exclude`, and the query index of each of its items."""
    if isinstance(exclude, _ORDERED_CONTAINERS):
        collections = list(exclude)
    elif (series := as_series(exclude)) is not None:
        collections = series.to_list()
    elif (array := as_array(exclude, "exclude")).ndim or np.isscalar(exclude):
        collections = np.atleast_1d(array).tolist()
    else:  # such as a dict, a set or a sparse matrix
        raise ValueError(
            "exclude must be a list with a collection of ids for each query, in the order of the queries, "
            f"but is a {type(exclude).__name__}."
        )
    items: list[Any] = []
    counts = []
    for query_index, collection in enumerate(collections):
        if _is_missing(collection):  # A join gives this for a user who has no history.
            collection = []
        # A flat list could mean one id for each query, or the same ids for all queries.
        if isinstance(collection, str | bytes) or not np.iterable(collection):
            raise ValueError(
                f"exclude must have a collection of ids for each query, but exclude[{query_index}] is "
                f"{collection!r}. Pass [ids] * n_queries to exclude the same ids from every query, or "
                "[[id] for id in ids] to exclude one id from each."
            )
        collection = list_ids(collection, "exclude")
        items += collection
        counts.append(len(collection))
    if len(counts) != n_queries:
        raise ValueError(
            f"exclude must have a collection of ids for each of the {n_queries} queries, but has "
            f"{len(counts)}."
        )
    return items, np.arange(n_queries).repeat(counts)


def has_only_binary_values(ids: IdValues) -> bool:
    """Return whether `ids` is not empty and holds only 0 and 1, as a mask of an integer dtype does."""
    return isinstance(ids, np.ndarray) and len(ids) > 0 and bool(ids.max() <= 1 and ids.min() >= 0)


def format_id(ids: IdValues, index: Any) -> str:
    """Return `ids[index]` as text for an error message."""
    return str.__repr__(ids[index]) if isinstance(ids, list) else str(ids[index])


def _convert_integers(integers: list[int], parameter_name: str) -> Array:
    try:
        return np.array(integers, np.int64)
    except OverflowError:
        min_id = min(integers)
        max_id = max(integers)
    if min_id < _INT64.min or max_id > _UINT64.max:
        raise ValueError(
            f"{parameter_name} has {min_id if min_id < _INT64.min else max_id}, which does not fit in 64 "
            "bits. Convert the ids to strings."
        )
    if min_id < 0:
        raise_mixed_signs(min_id, max_id)
    return np.array(integers, np.uint64)


def raise_mixed_signs(first_id: Any, second_id: Any) -> NoReturn:
    """Raise the error for a negative id together with one above the maximum of int64."""
    raise ValueError(
        f"The ids {first_id} and {second_id} cannot be in one index, because neither int64 nor uint64 holds "
        "both. Convert the ids to strings."
    )


def _is_missing(value: Any) -> bool:
    return not np.iterable(value) and is_missing(value)


def _raise_invalid_id(values: list[Any], parameter_name: str) -> NoReturn:
    # One missing value converts a column of integers to floats, so it is reported first.
    for index, value in enumerate(values):
        if _is_missing(value):
            raise ValueError(f"{parameter_name} has a missing id ({value!r}) at index {index}.")
    for index, value in enumerate(values):
        if not (isinstance(value, str) or is_integer(value)):
            raise ValueError(
                f"{parameter_name} must hold integers or strings, but has the {type(value).__name__} "
                f"{value!r} at index {index}."
            )
    is_string = [isinstance(value, str) for value in values]
    index = is_string.index(not is_string[0])
    raise ValueError(
        f"{parameter_name} must hold only integers or only strings, but has {values[0]!r} at index 0 and "
        f"{values[index]!r} at index {index}."
    )
