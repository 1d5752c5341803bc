"""The CRC-32 of a ZIP member, computed at the speed of memory, which is several times that of zlib.

A CRC is the remainder of the message modulo a polynomial, so subtracting any multiple of that polynomial
preserves it. One multiple is x^300 + x^155 + x^117 + x^89 + 1. Over GF(2), squaring doubles each exponent, so
the exponents may count blocks of any power-of-two size. A block can therefore be cleared by XORing it into
the blocks that follow it at the distances in `_LAGS`. That leaves only the last 300 blocks for zlib.
"""

import zlib

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned_zeros, as_read_only, make_chunks
from fastneighbors.core.jit.decorators import kernel

MIN_KERNEL_BYTES = 1 << 24  # zlib takes a few milliseconds for less, so small files need no compilation.

_LAGS = (145, 183, 211, 300)  # in blocks
_MAX_LAG = max(_LAGS)
_BLOCK_BYTES = 32
_RING_BLOCKS = 512  # A power of two above _MAX_LAG.
_PREFETCH_BLOCKS = 64
_BLOCKS_PER_CALL = 1 << 22
_ALL_ONES = 0xFFFFFFFF


def compute_crc32(data: Array) -> int:
    """Return `zlib.crc32(data)` for contiguous uint8[n_bytes]."""
    if len(data) < MIN_KERNEL_BYTES:
        return zlib.crc32(data.data)
    blocks = as_read_only(data[: len(data) & -_BLOCK_BYTES].reshape(-1, _BLOCK_BYTES))
    n_cleared = len(blocks) - _MAX_LAG
    ring = allocate_aligned_zeros((_RING_BLOCKS, _BLOCK_BYTES), np.uint8)
    ring.view(np.uint32)[-_MAX_LAG, 0] = _ALL_ONES  # CRC-32 starts by inverting the first four bytes.
    for chunk in make_chunks(n_cleared, _BLOCKS_PER_CALL):
        _clear_blocks(blocks, chunk.start, chunk.stop, ring)
    remainder = blocks[n_cleared:].copy()
    for lag in _LAGS:
        remainder[:lag] ^= ring[np.arange(n_cleared - lag, n_cleared) % _RING_BLOCKS]
    # zlib inverts the initial value, so _ALL_ONES starts it from zero.
    return zlib.crc32(data[blocks.nbytes :].data, zlib.crc32(remainder.data, _ALL_ONES))


@kernel
def _clear_blocks(blocks: Array, start: int, stop: int, ring: Array) -> None:
    """For i in [start, stop), write the value at which block i is cleared to `ring[i % _RING_BLOCKS]`.

    `blocks` is uint8[n_blocks, _BLOCK_BYTES], and `ring` is uint8[_RING_BLOCKS, _BLOCK_BYTES].
    """
    for index in range(start, stop):
        simd.prefetch(blocks, (index + _PREFETCH_BLOCKS, 0))
        block = simd.load(blocks, (index, 0), _BLOCK_BYTES)
        for lag in _LAGS:
            block ^= simd.load(ring, ((index - lag) & (_RING_BLOCKS - 1), 0), _BLOCK_BYTES)
        simd.store(ring, (index & (_RING_BLOCKS - 1), 0), block)
