"""Packs each row's ranks into 64-bit words, with as many bits for a column as its largest rank needs.

Most real columns have few distinct values, so a packed row is several times smaller than its int32 ranks, and
more of the table stays in the CPU cache. No field spans two words.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.jit.decorators import as_int, inline, simd_kernel

_WORD_BITS = 64
_VALUES_PER_CALL = 1 << 24  # The work of one kernel call, which Ctrl-C cannot interrupt.

_FIELD = np.dtype(
    [
        ("word", np.uint32),  # The index of the word in a row.
        ("shift", np.uint32),  # The index of the field's lowest bit in that word.
        ("mask", np.int64),  # The field's bits, after the shift.
    ]
)


class PackedRanks(NamedTuple):
    words: Array  # int64[n_rows, n_words]
    fields: Array  # _FIELD[n_columns]


def pack_ranks(ranks: Array, max_ranks: Array) -> PackedRanks:
    """Pack a result of `rank_columns` in place, and release the rest of its memory.

    No view of `ranks` may exist, and it must not be used afterward. `max_ranks` bounds each column.
    """
    fields = _plan_fields(max_ranks)
    n_rows, n_columns = ranks.shape
    n_words = int(fields["word"][-1]) + 1
    for chunk in make_chunks(n_rows, _VALUES_PER_CALL // n_columns):
        _pack_rows(ranks[chunk], fields, ranks.reshape(-1).view(np.int64)[chunk.start * n_words :])
    ranks.resize((n_rows, 2 * n_words), refcheck=False)
    return PackedRanks(words=ranks.view(np.int64), fields=fields)


@inline
def get_rank_field(ranks: PackedRanks, column: int) -> tuple[int, int, int]:
    """Return the `word`, `shift` and `mask` for which a rank is `(words[row, word] >> shift) & mask`."""
    field = ranks.fields[column]
    return field.word, as_int(field.shift), field.mask


def _plan_fields(max_ranks: Array) -> Array:
    fields = []
    word = shift = 0
    for max_rank in max_ranks.tolist():
        n_bits = max(max_rank.bit_length(), 1)
        if shift + n_bits > _WORD_BITS:
            word += 1
            shift = 0
        fields.append((word, shift, (1 << n_bits) - 1))
        shift += n_bits
    return np.array(fields, _FIELD)


@simd_kernel
def _pack_rows(ranks: Array, fields: Array, words: Array) -> None:
    """Pack `ranks`, int32[n_rows, an even count >= n_columns], to the start of `words`, a flat int64 array.

    The two may overlap if `words` does not start later: any two ranks fit in a word, and it is written after
    they are read.
    """
    index = 0
    for row in range(len(ranks)):
        bits = 0
        for column in range(len(fields)):
            shift = as_int(fields[column].shift)
            if column and not shift:
                words[np.uint64(index)] = bits
                index += 1
                bits = 0
            bits |= as_int(ranks[row, column]) << shift
        words[np.uint64(index)] = bits
        index += 1
