"""Validation of the arguments of queries and updates."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.conversion import as_array
from fastneighbors.core.parameters import is_float, is_integer, raise_invalid_parameter
from fastneighbors.index.ids.reading import collect_ids, format_id, has_only_binary_values, read_row_ids
from fastneighbors.index.ids.sequential import SequentialIds, convert_to_array
from fastneighbors.index.ids.table import IdTable
from fastneighbors.index.snapshot import RowIds, Snapshot

type Ids = ArrayLike | Iterable[int] | Iterable[str]
type IdsOrMask = Ids  # A mask is an array-like too.

_NO_POSITIONS = np.empty(0, np.int64)


class IndexedRows(Protocol):
    """The rows of a `Snapshot`, or those of all the shards of a `ShardedIndex`."""

    @property
    def ids(self) -> RowIds: ...

    @property
    def n_removed(self) -> int: ...

    def __len__(self) -> int: ...

    def get_live_mask(self) -> Array: ...

    def find_positions(self, ids: Any) -> Array: ...


def check_k(k: Any, n_eligible: int, row_kind: str, k_name: str = "k") -> int:
    """Return `k` as an int from 1 to `n_eligible`. `k_name` and `row_kind` are for the error message."""
    if not is_integer(k):
        raise_invalid_parameter(k_name, k, "an integer")
    if not 1 <= k <= n_eligible:
        raise ValueError(
            f"{k_name} must be between 1 and {n_eligible}, got {k}: the index has {n_eligible} {row_kind}."
        )
    return int(k)


def check_include_self(include_self: Any, has_queries: bool) -> None:
    if not isinstance(include_self, bool | np.bool_):
        raise_invalid_parameter("include_self", include_self, "True or False")
    if include_self and has_queries:
        raise ValueError(
            "include_self=True requires Q=None, which makes each indexed row a query. Omit Q, or omit "
            "include_self: a row of Q that is also in the index is not excluded from its own results."
        )


def check_radii(radius: ArrayLike | None, n_queries: int, allows_negative: bool = False) -> Array:
    """Return the user's `radius` as float64[n_queries]."""
    radii = as_array(radius, "radius")
    if radii.dtype.kind not in "iuf" or radii.shape not in ((), (n_queries,)):
        raise_invalid_parameter("radius", radius, f"a number, or one for each of the {n_queries} queries")
    is_valid = radii >= (-np.inf if allows_negative else 0)  # This is false for NaN.
    if not is_valid.all():
        requirement = "a number" if allows_negative else "at least 0"
        raise_invalid_parameter("radius", radii[~is_valid].item(0), requirement)
    return np.full(n_queries, radii, np.float64)


def resolve_allowed_mask(allowed: IdsOrMask, rows: IndexedRows) -> Array:
    """Convert the user's ids or mask by id to a mask by position, which is false for removed rows."""
    if isinstance(rows.ids, SequentialIds):
        is_allowed = rows.ids.convert_mask(_read_mask_by_id(allowed, rows, rows.ids))
    elif isinstance(allowed, frozenset):
        is_allowed = rows.ids.make_membership_mask(allowed, "allowed")
    else:
        values = collect_ids(allowed, "allowed")
        if _starts_with_bool(values):
            raise ValueError(
                "allowed is a boolean mask, but an index with ids= takes only ids, because updates change "
                "the order of its rows. Pass the ids that the mask selects, such as ids[mask]."
            )
        remedy = " To allow ids that may be absent, pass allowed=frozenset(ids)."
        ids = rows.ids.read_ids(values, "allowed")
        if len(ids) >= len(rows) > 2 and has_only_binary_values(ids):
            raise ValueError(
                "allowed looks like a mask of 0s and 1s, not ids. Pass the ids that the mask selects, such "
                "as ids[mask == 1]."
            )
        is_allowed = np.zeros(rows.ids.n_positions, bool)
        is_allowed[resolve_positions(ids, rows, remedy)] = True
    return is_allowed & rows.get_live_mask() if rows.n_removed else is_allowed


def resolve_positions(ids: Any, rows: IndexedRows, remedy: str = "") -> Array:
    """Return the position of each id in a result of `read_ids`, all of which must be in the index."""
    positions = rows.find_positions(ids)
    if len(positions) and positions[index := positions.argmin()] < 0:
        reason = ": it has been removed" if isinstance(rows.ids, SequentialIds) else ""
        raise ValueError(f"Id {format_id(ids, index)} is not in the index{reason}.{remedy}")
    return positions


def resolve_removed_positions(ids: Ids, snapshot: Snapshot) -> Array:
    """Return the sorted, distinct positions of the user's `ids`, all of which must be in the index."""
    positions = resolve_positions(snapshot.ids.read_ids(ids, "ids"), snapshot)
    return np.unique(positions) if len(positions) > 1 else positions


def resolve_new_ids(
    ids: Ids | None, n_rows: int, snapshot: Snapshot, allows_existing: bool
) -> tuple[RowIds, Array]:
    """Return the ids of `snapshot` followed by those of `n_rows` new rows, and the rows that they replace.

    The replaced rows are given as sorted positions. If there are any, `allows_existing` must be true.
    """
    row_ids = snapshot.ids
    if ids is None:
        if isinstance(row_ids, IdTable):
            raise ValueError("The index was built with ids=, so new rows need ids too. Pass add(X, ids=...).")
        return row_ids.assign_ids(n_rows), _NO_POSITIONS
    if isinstance(row_ids, SequentialIds):
        if not row_ids.is_unused:
            raise ValueError(
                "The index was built without ids=, so it assigns the ids of new rows itself. To pass ids to "
                "add or upsert, build it with ids=, such as NeighborIndex(X, ids=range(len(X)))."
            )
        return IdTable.from_ids(read_row_ids(ids, n_rows)), _NO_POSITIONS
    new_ids = row_ids.check_type(read_row_ids(ids, n_rows), "ids")
    positions = snapshot.find_positions(new_ids)
    replaced_positions = positions[positions >= 0]
    if len(replaced_positions) and not allows_existing:
        raise ValueError(
            f"ids has the duplicate id {format_id(new_ids, (positions >= 0).argmax())}, which is already in "
            "the index. Use upsert to replace its row."
        )
    replaced_positions.sort()
    return row_ids.append_ids(new_ids), replaced_positions


def contains_id(row_id: Any, rows: IndexedRows) -> bool:
    """Return whether `row_id` equals the id of a live row. As for a set, it may be of any type."""
    if not isinstance(row_id, str):
        if not (is_integer(row_id) or (is_float(row_id) and float(row_id).is_integer())):
            return False
        row_id = int(row_id)
    try:
        ids = rows.ids.read_ids([row_id], "id")
    except ValueError:  # The id is of the other type, or is out of range.
        return False
    return bool(rows.find_positions(ids)[0] >= 0)


def _starts_with_bool(values: Array | list[Any]) -> bool:
    first = values[:1] if isinstance(values, list) else values.flat[:1]
    return len(first) > 0 and isinstance(first[0], bool | np.bool_)


def _read_mask_by_id(allowed: IdsOrMask, rows: IndexedRows, row_ids: SequentialIds) -> Array:
    """Return `allowed` as bool[next_id]."""
    values = convert_to_array(allowed, "allowed")
    next_id = row_ids.next_id
    if values.dtype.kind == "b" and values.shape == (next_id,):
        return values
    mask_by_id = np.zeros(next_id, bool)
    if values.dtype.kind == "b":
        _check_short_mask(values, rows, row_ids)
        mask_by_id[: len(values)] = values
        return mask_by_id
    ids = row_ids.read_ids(values, "allowed")
    if len(ids) > 2 and row_ids.n_initial_ids <= len(ids) <= next_id and has_only_binary_values(ids):
        raise ValueError("allowed looks like a mask of 0s and 1s, not ids. Convert it with .astype(bool).")
    mask_by_id[ids] = True
    return mask_by_id


def _check_short_mask(mask: Array, rows: IndexedRows, row_ids: SequentialIds) -> None:
    """Raise unless `mask` can only be a mask by id that was made before some rows were added."""
    if mask.ndim != 1 or not row_ids.n_initial_ids <= len(mask) <= row_ids.next_id:
        raise ValueError(
            f"A mask for allowed is indexed by id, so it needs {row_ids.next_id} entries, one for each id "
            f"assigned so far, but it has shape {mask.shape}. Only added rows may be left out."
        )
    if len(mask) == len(rows) and (rows.find_positions(np.arange(len(mask))) < 0).any():
        raise ValueError(
            f"The mask for allowed has {len(mask)} entries, as many as index.ids, but {row_ids.next_id} ids "
            "have been assigned, so its meaning is ambiguous. Pass numpy.flatnonzero(mask) if it is indexed "
            "by id, or index.ids[mask] if it is in the order of index.ids."
        )
