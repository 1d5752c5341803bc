"""The detection of tables that consist mostly of zeros."""

import numpy as np
import pytest
import scipy.sparse

from fastneighbors.core.data.validation import ANY_COLUMNS, read_training_table


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array])
def test_is_mostly_zero_counts_every_row(convert):
    X = np.zeros((30_000, 20))
    X[::30] = 1
    assert read_training_table(convert(X), ANY_COLUMNS).is_mostly_zero()
    X[-4000:] = 1
    assert not read_training_table(convert(X), ANY_COLUMNS).is_mostly_zero()
