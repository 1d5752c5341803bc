"""The user's own ids, by position, with hash tables that find the position of an id.

The ids of the main segment are in the *base*, which is never modified, and is saved and mapped as it is.
Later ids are appended to the *tail*, which successive tables share: each sees only its own prefix. An id
that is added again gets a new position, and a lookup returns the last position that the table sees.
"""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, as_read_only, make_chunks
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.ids.encoding import NO_IDS, EncodedIds, decode_strings, encode_ids, gather_ids
from fastneighbors.index.ids.hashing import EMPTY_SLOT, allocate_slots, count_slots, find_ids, insert_ids
from fastneighbors.index.ids.reading import IdValues, format_id, raise_mixed_signs, read_ids

_STRING = np.dtype(object)
_DTYPES: dict[str | None, np.dtype | None] = {
    "int64": np.dtype(np.int64),
    "uint64": np.dtype(np.uint64),
    "string": _STRING,
    None: None,
}
_MIN_TAIL_CAPACITY = 16  # in ids
_STRINGS_PER_CHUNK = 1 << 16


class _HashedIds(NamedTuple):
    ids: EncodedIds
    slots: Array  # read-only


@dataclass
class _Tail:
    """Append-only arrays with spare capacity, which other threads may search during an append."""

    values: Array  # as in `EncodedIds`
    text: Array
    slots: Array  # as for `insert_ids`
    previous: Array
    # The number of ids that have been written, or have begun to be. If a table that is appended to has fewer,
    # an update was abandoned, and its ids are still in the slots.
    n_claimed: int = 0

    @classmethod
    def from_ids(cls, ids: EncodedIds, n_spare_ids: int = 0, n_spare_bytes: int = 0) -> _Tail:
        capacity = len(ids.values) + n_spare_ids
        text = np.zeros(len(ids.text) + n_spare_bytes, np.uint8)
        tail = cls(np.zeros(capacity, np.int64), text, *allocate_slots(capacity))
        tail.append_ids(ids)
        return tail

    @functools.cached_property
    def view(self) -> _HashedIds:
        """Read-only views of the arrays, including their spare capacity."""
        return _HashedIds(EncodedIds.from_arrays(self.values, self.text), as_read_only(self.slots))

    def count_bytes(self, n_ids: int) -> int:
        """Return the size of the text of the first `n_ids`."""
        return int(self.values[n_ids - 1]) if n_ids and len(self.text) else 0

    def get_prefix(self, n_ids: int) -> EncodedIds:
        return EncodedIds.from_arrays(self.values[:n_ids], self.text[: self.count_bytes(n_ids)])

    def can_append(self, n_ids: int, new_ids: EncodedIds) -> bool:
        """Return whether `new_ids` can follow the first `n_ids` without a reallocation."""
        return (
            self.n_claimed == n_ids
            and n_ids + len(new_ids.values) <= len(self.values)
            and self.count_bytes(n_ids) + len(new_ids.text) <= len(self.text)
        )

    def append_ids(self, ids: EncodedIds) -> None:
        start = self.n_claimed
        self.n_claimed = stop = start + len(ids.values)
        if stop == start:
            return
        n_bytes = self.count_bytes(start)
        self.text[n_bytes : n_bytes + len(ids.text)] = ids.text
        self.values[start:stop] = ids.values + n_bytes
        insert_ids(self.view.ids, start, stop, self.slots, self.previous)

    def find_ids(self, queries: EncodedIds, n_ids: int) -> Array:
        """Return the last index of each of `queries` among the first `n_ids`, or -1."""
        indices = find_ids(*self.view, queries)
        while self.n_claimed > n_ids and (is_later := indices >= n_ids).any():
            indices[is_later] = self.previous[indices[is_later]]
        return indices


@dataclass
class IdTable:
    """The id at each position. Only `append_ids` writes to shared arrays, so only it needs a lock."""

    dtype: np.dtype | None  # int64, uint64 or object, for strings. None until the first id is added.
    base: _HashedIds
    tail: _Tail = field(default_factory=lambda: _Tail.from_ids(NO_IDS))
    n_tail_ids: int = 0
    # The last result of `make_membership_mask` for each set that still exists, by `id(set)`.
    cached_masks: dict[int, tuple[Array, weakref.ref[Any]]] = field(default_factory=dict)

    @classmethod
    def from_ids(cls, ids: IdValues) -> IdTable:
        """Return a table of a copy of `ids`, which must be distinct."""
        base, previous = _hash_ids(encode_ids(ids.copy()))
        _check_distinct(ids, previous, 0)
        return cls(_get_dtype(ids) if len(ids) else None, base)

    @classmethod
    def deserialize_state(cls, reader: FieldReader, n_positions: int) -> IdTable:
        """Return a table that uses the arrays of the file without copying them."""
        dtype = _DTYPES[reader["type"].read_choice(_DTYPES)]
        reader["type"].check_condition(dtype is not None or not n_positions, "be the type of the ids")
        values = reader["values"].read_array((n_positions,), np.int64)
        has_text = dtype is _STRING and n_positions > 0
        text = reader["text"].read_array((None if has_text else 0,), np.uint8)
        if has_text:
            is_partition = values[0] > 0 and values[-1] == len(text) and (values[1:] > values[:-1]).all()
            reader["values"].check_condition(
                is_partition and not text[values - 1].any(), "hold the end of each string"
            )
            str(text.data, "utf-8", "surrogatepass")  # UnicodeDecodeError is a ValueError.
        slots = reader["slots"].read_array((count_slots(n_positions),), np.int32)
        reader["slots"].check_range(slots, EMPTY_SLOT, n_positions - 1)
        base = _HashedIds(EncodedIds.from_arrays(values, text), as_read_only(slots))
        reader["slots"].check_condition(
            np.count_nonzero(slots != EMPTY_SLOT) == n_positions
            and np.array_equal(find_ids(*base, base.ids), np.arange(n_positions)),
            "be a hash table of distinct ids",
        )
        return cls(dtype, base)

    def serialize_state(self) -> dict[str, Any]:
        """Return the state of a table that `select_positions` returned, and whose ids are distinct."""
        return {
            "type": next(name for name, dtype in _DTYPES.items() if str(dtype) == str(self.dtype)),
            "values": self.base.ids.values,
            "text": self.base.ids.text,
            "slots": self.base.slots,
        }

    def __getstate__(self) -> tuple[Any, ...]:
        """Return a state that shares no mutable array, and omits the ids of later and abandoned updates."""
        return self.dtype, self.base, self.tail.get_prefix(self.n_tail_ids)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype, base, tail_ids = state
        self.base = _HashedIds(EncodedIds.from_arrays(*base.ids), as_read_only(base.slots))
        self.tail = _Tail.from_ids(tail_ids)
        self.n_tail_ids = len(tail_ids.values)
        self.cached_masks = {}

    @property
    def n_positions(self) -> int:
        return len(self.base.ids.values) + self.n_tail_ids

    @property
    def is_unused(self) -> bool:
        """Whether the index has never held a row."""
        return self.dtype is None

    @property
    def has_strings(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "O"

    def append_ids(self, ids: IdValues) -> IdTable:
        """Return a table with `ids` at the next positions. They must be distinct, and of the table's type."""
        if not len(ids):
            return self
        dtype = self._promote_dtype(ids)
        encoded = encode_ids(ids)
        start = self.n_tail_ids
        tail = self.tail
        if not tail.can_append(start, encoded):
            prefix = tail.get_prefix(start)
            n_spare_bytes = len(prefix.text) + len(encoded.text)
            tail = _Tail.from_ids(prefix, max(start + len(ids), _MIN_TAIL_CAPACITY), n_spare_bytes)
        tail.append_ids(encoded)
        if len(ids) > 1:
            _check_distinct(ids, tail.previous[start : start + len(ids)], start)
        return IdTable(dtype, self.base, tail, start + len(ids), self.cached_masks)

    def get_last_ids(self, count: int) -> Array:
        """Return the ids at the last `count` positions."""
        if not count:
            return np.empty(0, self.dtype or np.int64)
        return self.convert_positions(np.arange(self.n_positions - count, self.n_positions), Job(1))

    def select_positions(self, positions: Array) -> IdTable:
        """Return a table whose base holds the ids at the increasing `positions`, and no trace of others."""
        if len(positions) == self.n_positions and not self.n_tail_ids:
            return IdTable(self.dtype, self.base)
        return IdTable(self.dtype, _hash_ids(self._gather_ids(positions))[0])

    def convert_positions(self, positions: Array, job: Job) -> Array:
        """Return the id at each of the int64 `positions`, in an array of the same shape."""
        flat_positions = positions.reshape(-1)
        if not self.has_strings:
            values = self._gather_ids(flat_positions).values
            return values.astype(self.dtype or np.int64).reshape(positions.shape)
        if len(flat_positions) > self.n_positions:  # Repeated ids then share one object.
            return self.convert_positions(np.arange(self.n_positions), job)[positions]
        strings = np.empty(len(flat_positions), object)
        for chunk in make_chunks(len(strings), _STRINGS_PER_CHUNK):
            strings[chunk] = decode_strings(self._gather_ids(flat_positions[chunk]))
        return strings.reshape(positions.shape)

    def read_ids(self, ids: Any, parameter_name: str) -> IdValues:
        """Return the user's `ids` flattened, after checking that they have the type of this table's."""
        return self.check_type(read_ids(ids, parameter_name), parameter_name)

    def check_type(self, ids: IdValues, parameter_name: str) -> IdValues:
        """Return `ids`, which must be strings if this table's are, and otherwise integers."""
        if len(ids) and not self.is_unused and isinstance(ids, list) != self.has_strings:
            given, expected = ("integer", "strings") if self.has_strings else ("string", "integers")
            raise ValueError(
                f"{parameter_name} has the {given} {format_id(ids, 0)}, but the ids of the index are "
                f"{expected}."
            )
        return ids

    def find_positions(self, ids: IdValues) -> Array:
        """Return the last position of each id in a result of `read_ids`, or -1 if it has none."""
        queries = encode_ids(ids)
        positions = find_ids(*self.base, queries)
        if self.n_tail_ids:
            indices = self.tail.find_ids(queries, self.n_tail_ids)
            np.add(indices, len(self.base.ids.values), out=positions, where=indices >= 0)
        if isinstance(ids, np.ndarray) and ids.dtype != self.dtype:
            positions[queries.values < 0] = -1  # The same bits are another number in the other dtype.
        return positions

    def make_membership_mask(self, id_set: frozenset[Any], parameter_name: str) -> Array:
        """Return bool[n_positions], true for each live row whose id is in `id_set`. It must not be modified.

        The mask is cached, so a later call tests only the ids that have been appended since.
        """
        key = id(id_set)
        n_positions = self.n_positions
        mask = self.cached_masks[key][0] if key in self.cached_masks else None
        if mask is None or len(mask) > n_positions or not len(mask):
            positions = self.find_positions(self.read_ids(id_set, parameter_name))
            mask = np.zeros(n_positions, bool)
            mask[positions[positions >= 0]] = True
        elif len(mask) < n_positions:
            new_ids = self.convert_positions(np.arange(len(mask), n_positions), Job(1)).tolist()
            mask = np.concatenate([mask, np.fromiter(map(id_set.__contains__, new_ids), bool, len(new_ids))])
        self.cached_masks[key] = mask, weakref.ref(id_set, functools.partial(self.cached_masks.pop, key))
        return mask

    def _gather_ids(self, positions: Array) -> EncodedIds:
        return gather_ids(self.base.ids, self.tail.view.ids, positions)

    def _promote_dtype(self, ids: IdValues) -> np.dtype:
        """Return a dtype that holds both the existing ids and `ids`."""
        dtype = _get_dtype(ids)
        if self.dtype is None or self.dtype == dtype:
            return dtype
        assert isinstance(ids, np.ndarray)
        if not len(new_ids := ids[ids.view(np.int64) < 0]):
            return self.dtype
        old_ids = self.convert_positions(np.arange(self.n_positions), Job(1))
        if len(old_ids := old_ids[old_ids.view(np.int64) < 0]):
            raise_mixed_signs(old_ids[0], new_ids[0])
        return dtype


def _get_dtype(ids: IdValues) -> np.dtype:
    return ids.dtype if isinstance(ids, np.ndarray) else _STRING


def _hash_ids(ids: EncodedIds) -> tuple[_HashedIds, Array]:
    """Return `ids` with their hash table, and `previous` as `insert_ids` sets it."""
    slots, previous = allocate_slots(len(ids.values))
    insert_ids(ids, 0, len(ids.values), slots, previous)
    return _HashedIds(ids, as_read_only(slots)), previous


def _check_distinct(ids: IdValues, previous: Array, start: int) -> None:
    """Raise if one of `ids` repeats. They were inserted from index `start`, which gave `previous`."""
    if (is_repeated := previous >= start).any():
        index = is_repeated.argmax()
        raise ValueError(
            f"ids must be unique, but has the duplicate id {format_id(ids, index)} at indices "
            f"{previous[index] - start} and {index}."
        )
