"""Warnings point at the user's code."""

import numpy as np
import pytest

from fastneighbors.core.data.targets import read_labels


def test_warning_is_attributed_to_the_caller_outside_the_library():
    with pytest.warns(UserWarning, match="column-vector") as records:
        read_labels(np.zeros((3, 1)), 3)
    assert [record.filename for record in records] == [__file__]
