"""Integer and string ids as flat arrays, which kernels can read and files can map."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, as_read_only
from fastneighbors.core.jit.decorators import inline, kernel
from fastneighbors.index.ids.reading import IdValues

_TERMINATOR = "\0"
_CODEC = ("utf-8", "surrogatepass")  # File names can hold unpaired surrogates.
_NO_TEXT = as_read_only(np.empty(0, np.uint8))


class EncodedIds(NamedTuple):
    """A sequence of ids. Both arrays are read-only and have no padding, so kernels compile once."""

    # int64[n_ids]: the bits of each integer, or the offset in `text` at which each string ends.
    values: Array
    # uint8: the UTF-8 bytes of the strings, each followed by a zero byte. Empty for integers.
    text: Array = _NO_TEXT

    @classmethod
    def from_arrays(cls, values: Array, text: Array) -> EncodedIds:
        return cls(as_read_only(values), as_read_only(text))


NO_IDS = EncodedIds(as_read_only(np.empty(0, np.int64)))


def encode_ids(ids: IdValues) -> EncodedIds:
    """Return `ids` encoded. Integers are not copied."""
    if isinstance(ids, np.ndarray):
        return EncodedIds(as_read_only(np.require(ids, requirements=("C", "A")).view(np.int64)))
    if not ids:
        return NO_IDS
    text = np.frombuffer((_TERMINATOR.join(ids) + _TERMINATOR).encode(*_CODEC), np.uint8)
    ends = np.array([len(text)]) if len(ids) == 1 else np.flatnonzero(text == 0) + 1
    if len(ends) != len(ids):  # An id contains the terminator.
        ends = np.cumsum([len(string.encode(*_CODEC)) + 1 for string in ids])
    ends.setflags(write=False)
    return EncodedIds(ends, text)


def decode_strings(ids: EncodedIds) -> Array:
    """Return string ids as an array of Python objects."""
    strings = str(ids.text.data, *_CODEC).split(_TERMINATOR)[:-1]
    if len(strings) != len(ids.values):  # An id contains the terminator.
        strings = [str(part[:-1].data, *_CODEC) for part in np.split(ids.text, ids.values[:-1])]
    return np.fromiter(strings, object, len(strings))


def gather_ids(first: EncodedIds, second: EncodedIds, indices: Array) -> EncodedIds:
    """Return a copy of the ids at the flat int64 `indices` in the concatenation of `first` and `second`."""
    values = np.empty(len(indices), np.int64)
    text = np.empty(0, np.uint8)
    if n_bytes := _gather_ids(*first, *second, indices, values, text):
        text = np.empty(n_bytes, np.uint8)
        _gather_ids(*first, *second, indices, values, text)
    return EncodedIds.from_arrays(values, text)


@inline
def get_string_range(values: Array, index: int) -> slice:
    """Return the range in `EncodedIds.text` of the string at `index`, with its terminator."""
    return slice(values[index - 1] if index else 0, values[index])


@kernel
def _gather_ids(
    first_values: Array,
    first_text: Array,
    second_values: Array,
    second_text: Array,
    indices: Array,
    out_values: Array,
    out_text: Array,
) -> int:
    """Write the ids at `indices` in two concatenated `EncodedIds`, and return the size of their text.

    `indices` and `out_values` are int64[n_ids]. `out_text` is uint8 of that size, or empty to only count it.
    """
    n_bytes = 0
    for out_index, index in enumerate(indices):
        is_first = index < len(first_values)
        values = first_values if is_first else second_values
        text = first_text if is_first else second_text
        source_index = index if is_first else index - len(first_values)
        if not len(text):
            out_values[out_index] = values[source_index]
            continue
        string = text[get_string_range(values, source_index)]
        if len(out_text):
            for offset in range(len(string)):
                out_text[n_bytes + offset] = string[offset]
        n_bytes += len(string)
        out_values[out_index] = n_bytes
    return n_bytes
