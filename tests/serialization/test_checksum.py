import zlib

import numpy as np
import pytest

from fastneighbors.core.serialization import checksum


@pytest.mark.parametrize("n_bytes", [0, 19_999, 20_000, 20_001, 26_016, 32_031, 100_003])
@pytest.mark.parametrize("offset", [0, 3])
def test_crc32_equals_zlib(n_bytes, offset, monkeypatch):
    monkeypatch.setattr(checksum, "MIN_KERNEL_BYTES", 20_000)
    monkeypatch.setattr(checksum, "_BLOCKS_PER_CALL", 700)
    data = np.random.default_rng(n_bytes).integers(256, size=offset + n_bytes, dtype=np.uint8)[offset:]
    assert checksum.compute_crc32(data) == zlib.crc32(data)
