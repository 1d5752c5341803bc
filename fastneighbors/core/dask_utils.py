"""Access to the row partitions of Dask arrays and data frames. Dask is imported only when one is passed."""

import copy
import functools
import uuid
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.conversion import as_array
from fastneighbors.core.data.validation import check_not_empty


def is_dask_collection(data: Any) -> bool:
    """Return whether `data` is a partitioned Dask collection. An xarray object has only `__dask_graph__`."""
    cls = type(data)
    return cls is not np.ndarray and hasattr(cls, "__dask_graph__") and hasattr(cls, "to_delayed")


def map_delayed(function: Callable[..., Any], *iterables: Iterable[Any], **constants: Any) -> list[Any]:
    """Return one delayed call for each item, as `map` would call `function`.

    `constants` are passed to every call as keyword arguments, and Dask does not traverse them.
    """
    import dask

    name = function.__name__.strip("_")
    call = dask.delayed(functools.partial(function, **constants), name=name)
    return [call(*args, dask_key_name=f"{name}-{uuid.uuid4().hex}") for args in zip(*iterables, strict=True)]


class Partitions(NamedTuple):
    """The non-empty row partitions of a Dask collection."""

    delayed_partitions: list[Any]  # The delayed value of each partition.
    row_offsets: list[int]  # The first row of each partition, followed by the total number of rows.

    @classmethod
    def from_collection(cls, data: Any, client: Any) -> Partitions:
        """Return the partitions of `data`. `client` computes their lengths if those are unknown."""
        partitions, lengths = _list_row_partitions(data)
        if np.isnan(lengths).any():
            lengths = client.compute(map_delayed(len, partitions), sync=True)
        return cls(
            delayed_partitions=[
                partition for partition, length in zip(partitions, lengths, strict=True) if length
            ],
            row_offsets=np.cumsum([0, *filter(None, lengths)]).tolist(),
        )

    @property
    def n_rows(self) -> int:
        return self.row_offsets[-1]

    def check_not_empty(self) -> Partitions:
        """Return these partitions, or raise a ValueError if they have no rows."""
        check_not_empty(self.n_rows)
        return self

    def partition_like(self, data: Any, input_name: str, client: Any) -> list[Any]:
        """Split `data`, a Dask collection or an in-memory array-like, at the row boundaries of `self`."""
        if data is None:
            return [None] * len(self.delayed_partitions)
        if not is_dask_collection(data):
            array = as_array(data, input_name)
            array = array if array.ndim else np.broadcast_to(array, self.n_rows)
            self._check_row_count(len(array), input_name)
            return [array[start:stop] for start, stop in pairwise(self.row_offsets)]
        source = Partitions.from_collection(data, client)
        self._check_row_count(source.n_rows, input_name)
        # Each of these partitions overlaps a consecutive range of the source's partitions.
        range_starts = np.searchsorted(source.row_offsets, self.row_offsets[:-1], "right") - 1
        range_stops = np.searchsorted(source.row_offsets, self.row_offsets[1:])
        overlapping = [
            source.delayed_partitions[start:stop]
            for start, stop in zip(range_starts, range_stops, strict=True)
        ]
        offsets = np.subtract(self.row_offsets[:-1], np.take(source.row_offsets, range_starts)).tolist()
        lengths = np.diff(self.row_offsets).tolist()
        return map_delayed(_slice_partitions, overlapping, offsets, lengths, input_name=input_name)

    def _check_row_count(self, n_rows: int, input_name: str) -> None:
        if n_rows != self.n_rows:
            raise ValueError(f"X has {self.n_rows} rows but {input_name} has {n_rows}.")


def map_over_dask_partitions(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a prediction method to return a lazy Dask array, partitioned like `X`, for a Dask `X`."""

    @functools.wraps(method)
    def dispatch_on_input(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dask_collection(X):
            return _predict_lazily(self, method.__name__, X, args, kwargs)
        return method(self, X, *args, **kwargs)

    return dispatch_on_input


def _predict_lazily(
    model: Any, method_name: str, X: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    import dask
    import dask.array

    # A call with zero rows validates the columns, and gives the dtype and trailing shape of the result.
    empty_input = X._meta if hasattr(X, "columns") else np.empty((0, *X.shape[1:]))
    empty_result = _call_method(model, empty_input, method_name, args, kwargs)
    partitions, lengths = _list_row_partitions(X)
    # As part of the graph, the model survives the loss of any worker. The copy isolates it from a later fit.
    delayed_model = dask.delayed(copy.copy(model), name=f"model-{uuid.uuid4().hex}", traverse=False)
    models = [delayed_model] * len(partitions)
    results = map_delayed(_call_method, models, partitions, method_name=method_name, args=args, kwargs=kwargs)

    def concatenate_blocks(blocks: list[Any], meta: Array) -> Any:
        arrays = [
            dask.array.from_delayed(block, (length, *meta.shape[1:]), meta=meta)
            for block, length in zip(blocks, lengths, strict=True)
        ]
        return dask.array.concatenate(arrays)

    if isinstance(empty_result, list):
        return [
            concatenate_blocks([result[output] for result in results], meta)
            for output, meta in enumerate(empty_result)
        ]
    return concatenate_blocks(results, empty_result)


def _call_method(model: Any, X: Any, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(model, method_name)(X, *args, **kwargs)


def _list_row_partitions(data: Any) -> tuple[list[Any], list[Any]]:
    """Return delayed partitions that span all columns, and their lengths, which are NaN if unknown."""
    # Look at the type, since a data frame exposes a column named "chunks" as an attribute.
    if not hasattr(type(data), "chunks"):
        partitions = data.to_delayed()
        return partitions, [np.nan] * len(partitions)
    if data.ndim > 1 and data.npartitions > len(data.chunks[0]):
        data = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
    return data.to_delayed().ravel().tolist(), list(data.chunks[0])


def _slice_partitions(partitions: list[Any], offset: int, length: int, input_name: str) -> Array:
    rows = np.concatenate([as_array(partition, input_name) for partition in partitions])
    return rows[offset : offset + length]
