"""The ids that an index assigns itself: consecutive integers from 0, which are never reused."""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, downcast_integers, make_chunks
from fastneighbors.core.data.conversion import as_array
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.ids.reading import collect_ids

_IDS_PER_TASK = 1 << 17


class SequentialIds(NamedTuple):
    """Increasing ids. A final run of consecutive ids takes no memory."""

    explicit_ids: Array  # int64 ids of the first positions; the rest are consecutive up to `next_id - 1`
    next_id: int
    n_positions: int
    n_initial_ids: int  # `next_id` when the index was built

    @classmethod
    def from_row_count(cls, n_rows: int) -> SequentialIds:
        """Return the ids of a new index, which equal the positions."""
        return cls(np.empty(0, np.int64), next_id=n_rows, n_positions=n_rows, n_initial_ids=n_rows)

    @classmethod
    def deserialize_state(cls, reader: FieldReader, n_positions: int) -> SequentialIds:
        next_id = reader["next_id"].read_int(n_positions)
        explicit_ids = reader["first_ids"].read_increasing_ints(0, next_id - 1)
        n_consecutive = n_positions - len(explicit_ids)
        reader["first_ids"].check_condition(
            n_consecutive >= 0
            and n_positions <= MAX_ROWS
            and explicit_ids.max(initial=-1) < next_id - n_consecutive,
            "come before the ids of the other rows",
        )
        has_initial_count = "n_initial_ids" in reader.raw
        n_initial_ids = reader["n_initial_ids"].read_int(0, next_id) if has_initial_count else next_id
        return cls(explicit_ids, next_id, n_positions, n_initial_ids)

    def serialize_state(self) -> dict[str, Any]:
        return {
            "first_ids": downcast_integers(self.explicit_ids),
            "next_id": self.next_id,
            "n_initial_ids": self.n_initial_ids,
        }

    @property
    def is_unused(self) -> bool:
        """Whether the index has never held a row."""
        return not self.next_id

    def assign_ids(self, n_rows: int) -> SequentialIds:
        """Return these ids followed by `n_rows` new ones."""
        return SequentialIds(
            self.explicit_ids, self.next_id + n_rows, self.n_positions + n_rows, self.n_initial_ids
        )

    def get_last_ids(self, count: int) -> Array:
        """Return the ids that the last call of `assign_ids` added, where `count` is their number."""
        return np.arange(self.next_id - count, self.next_id, dtype=np.int64)

    def select_positions(self, positions: Array) -> SequentialIds:
        """Return the ids at the increasing `positions`, for the positions from 0."""
        ids = self.convert_positions(positions.copy(), Job(1))
        explicit_ids = ids[ids != np.arange(self.next_id - len(ids), self.next_id)]
        return self._replace(explicit_ids=explicit_ids, n_positions=len(ids))

    def convert_positions(self, positions: Array, job: Job) -> Array:
        """Return the id at each of the C-contiguous int64 `positions`, which are overwritten."""
        if id_offset := self.next_id - self.n_positions:
            flat_positions = positions.reshape(-1)
            job.run(
                lambda chunk: _convert_to_ids(flat_positions[chunk], self.explicit_ids, id_offset),
                make_chunks(len(flat_positions), _IDS_PER_TASK),
            )
        return positions

    def convert_mask(self, mask_by_id: Array) -> Array:
        """Return a mask by position, from bool[next_id]."""
        first_consecutive_id = self.next_id - (self.n_positions - len(self.explicit_ids))
        return np.concatenate([mask_by_id[self.explicit_ids], mask_by_id[first_consecutive_id:]])

    def read_ids(self, ids: Any, parameter_name: str) -> Array:
        """Return the user's `ids` as a flat int64 array, after checking that each has been assigned."""
        array = convert_to_array(ids, parameter_name)
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(
                f"{parameter_name} must be integer ids, because the index was built without ids=, but has "
                f"dtype {array.dtype}, such as {array.ravel()[:1].tolist()[0]!r}."
            )
        array = array.ravel()
        if len(array):
            # On short arrays, argmin and argmax have much less overhead than min and max.
            for extreme_id in (array[array.argmin()], array[array.argmax()]):
                if not 0 <= extreme_id < self.next_id:
                    raise ValueError(
                        f"Id {extreme_id} is not in the index: the ids assigned so far are 0 to "
                        f"{self.next_id - 1}."
                    )
        return array.astype(np.int64, copy=False)

    def find_positions(self, ids: Any) -> Array:
        """Return the position of each id in a result of `read_ids`, or -1 if it no longer has one."""
        positions: Array = ids - (self.next_id - self.n_positions)
        if not len(self.explicit_ids):
            return np.maximum(positions, -1)
        explicit_positions = self.explicit_ids.searchsorted(ids)
        explicit_positions[self.explicit_ids.take(explicit_positions, mode="clip") != ids] = -1
        return np.where(positions < len(self.explicit_ids), explicit_positions, positions)


def convert_to_array(values: Any, parameter_name: str) -> Array:
    """Return a container of integers or booleans as an array, with the dtype that its items share."""
    array = as_array(collect_ids(values, parameter_name), parameter_name)
    return np.array(array.tolist()) if array.dtype.kind == "O" else array


@kernel
def _convert_to_ids(positions: Array, explicit_ids: Array, id_offset: int) -> None:
    """Replace each position by its entry in `explicit_ids`, or beyond those by `position + id_offset`.

    Both arrays are one-dimensional int64, without padding. Positions are not negative.
    """
    for index, position in enumerate(positions):
        if position < len(explicit_ids):
            positions[index] = explicit_ids[np.uint64(position)]
        else:
            positions[index] = position + id_offset
