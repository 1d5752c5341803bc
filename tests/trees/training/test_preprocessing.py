"""The splitter that `select_splitter` chooses for each type of table."""

from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse

from trees import DecisionTreeRegressor
from trees.splitting.plan import DenseInputs, SingleThresholdInputs, SparseInputs

CONTINUOUS = np.random.default_rng(0).random((2000, 40))
BINARY = (CONTINUOUS < 0.5) * 1.0
SPARSE = scipy.sparse.csr_array(CONTINUOUS * (CONTINUOUS < 0.01))


@pytest.mark.parametrize(
    ("X", "params", "expected_inputs", "expected_sweep"),
    [
        (CONTINUOUS, {}, DenseInputs, False),
        (CONTINUOUS, {"splitter": "random"}, SingleThresholdInputs, False),
        (BINARY, {}, SingleThresholdInputs, False),
        (BINARY[:100], {}, DenseInputs, False),
        (SPARSE, {}, SparseInputs, False),
        (SPARSE, {"splitter": "random"}, SparseInputs, False),
        (SPARSE, {"criterion": "absolute_error"}, DenseInputs, True),
    ],
)
def test_selected_splitter(X, params, expected_inputs, expected_sweep, monkeypatch):
    allocate = Mock(side_effect=InterruptedError)  # Stops the fit before the grower is compiled.
    monkeypatch.setattr("trees.training.grower.allocate_node_search", allocate)
    with pytest.raises(InterruptedError):
        DecisionTreeRegressor(**params).fit(X, np.arange(X.shape[0]))
    plan = allocate.call_args.args[0]
    assert type(plan.inputs) is expected_inputs
    assert plan.use_sweep == expected_sweep
