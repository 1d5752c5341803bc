"""Settings of Numba under which kernels cannot run."""

from tests.fastneighbors.core.jit.sample_package import run_program

DISABLED_JIT_SOURCE = """
import numpy as np
from fastneighbors import KNNClassifier, NeighborIndex
from trees import DecisionTreeRegressor, RandomForestClassifier
X = np.random.default_rng(0).random((300, 20))
fits = [model().fit for model in (KNNClassifier, DecisionTreeRegressor, RandomForestClassifier)]
for call in [*fits, lambda X, y: NeighborIndex(X).query(X)]:
    try:
        call(X, X[:, 0] > 0.5)
    except RuntimeError as error:
        print(error)
"""


def test_disabled_jit_gets_one_clear_error(tmp_path):
    messages = run_program(tmp_path, DISABLED_JIT_SOURCE, NUMBA_DISABLE_JIT="1").splitlines()
    assert messages == 4 * messages[:1]
    assert "Unset NUMBA_DISABLE_JIT" in messages[0]
