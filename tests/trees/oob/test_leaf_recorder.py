"""With many classes, `oob_decision_function_` is built only when it is read."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trees import RandomForestClassifier

pytestmark = pytest.mark.filterwarnings("ignore:The number of unique classes")


def make_data(row_count, class_count):
    rng = np.random.default_rng(0)
    y = np.arange(row_count) % class_count
    return rng.standard_normal((row_count, 3)) + y[:, None] / 2, y


@pytest.mark.parametrize("min_samples_leaf", [1, 3])
@pytest.mark.parametrize("output_count", [1, 2])
def test_oob_results_equal_the_mean_of_the_trees(min_samples_leaf, output_count):
    X, y = make_data(200, 50)
    targets = np.column_stack([y, y % 2][:output_count])
    forest = RandomForestClassifier(7, min_samples_leaf=min_samples_leaf, random_state=0)
    forest.fit(X, targets.squeeze())
    assert forest._oob_leaf_indices is not None

    votes = np.zeros((200, 50, output_count))
    tree_counts = np.zeros(200)
    expected_curve = []
    for tree, drawn_rows in zip(forest, forest.estimators_samples_, strict=True):
        is_oob = ~np.isin(np.arange(200), drawn_rows)
        outputs = tree.predict_proba(X[is_oob])
        for output, probabilities in enumerate(outputs if output_count > 1 else [outputs]):
            votes[is_oob, : probabilities.shape[1], output] += probabilities
        tree_counts += is_oob
        expected_curve.append((votes.argmax(axis=1) == targets).all(axis=1)[tree_counts > 0].mean())
    is_scored = tree_counts > 0
    assert not is_scored.all()
    assert_allclose(forest.oob_curve_, expected_curve)
    assert forest.oob_score_ == expected_curve[-1]
    expected = votes[is_scored] / tree_counts[is_scored, None, None]
    assert_allclose(forest.oob_decision_function_[is_scored], expected.squeeze())
    assert np.isnan(forest.oob_decision_function_[~is_scored, :2]).all()


def test_fit_pickle_and_file_do_not_hold_rows_times_classes(tmp_path):
    X, y = make_data(4000, 2000)
    dense_bytes = 8 * 4000 * 2000
    forest = RandomForestClassifier(3, n_jobs=1, random_state=0).fit(X, y)  # Compiles the kernels.
    RandomForestClassifier()._repr_html_()  # Imports its modules.
    tracemalloc.start()
    try:
        forest.fit(X, y)
        assert "oob_score_" in dir(forest)
        forest._repr_html_()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < dense_bytes / 4  # The split search takes about 4 kB for each class.

    expected = forest.oob_decision_function_
    forest.save(tmp_path / "forest")
    assert (tmp_path / "forest").stat().st_size < dense_bytes / 50
    pickled = pickle.dumps(forest)
    assert len(pickled) < dense_bytes / 50
    for loaded in (pickle.loads(pickled), RandomForestClassifier.load(tmp_path / "forest")):
        assert_array_equal(loaded.oob_decision_function_, expected)


def test_refit_replaces_oob_decision_function():
    forest = RandomForestClassifier(3, random_state=0)
    for class_count in (50, 2, 40):
        assert forest.fit(*make_data(200, class_count)).oob_decision_function_.shape == (200, class_count)
    forest.set_params(oob_score=False).fit(*make_data(200, 50))
    assert not hasattr(forest, "oob_decision_function_")


def test_load_rejects_leaf_index_outside_the_tree(tmp_path):
    forest = RandomForestClassifier(3, random_state=0).fit(*make_data(200, 50))
    forest._oob_leaf_indices[0, 0] = forest[0].get_n_leaves()
    forest.save(tmp_path / "forest")
    with pytest.raises(ValueError, match="oob_leaf_indices"):
        RandomForestClassifier.load(tmp_path / "forest")
