"""Every code path of `read_labels` agrees with `numpy.unique`."""

import numpy as np
import pytest

from fastneighbors.core.data.targets import read_labels
from tests.checks import assert_arrays_equal


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64, np.uint64, np.float32])
@pytest.mark.parametrize("values", [[0], [3, 0, 7], [1, 50], [2, 127], [-1, 1]], ids=str)
@pytest.mark.parametrize("n_rows", [0, 50])
def test_classes_and_codes_match_numpy_unique(dtype, values, n_rows):
    labels = np.random.default_rng(0).choice(values, n_rows).astype(dtype)
    classes, codes = np.unique(labels, return_inverse=True)
    assert_arrays_equal(read_labels(labels, n_rows), (classes, codes.astype(np.uint32)))
