"""The inspection, export and saving of tuned forests with several stages."""

import functools
import importlib.util
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

from tests.checks import predict_outputs
from tests.serialization.test_invalid_files import read_archive, write_archive
from tests.trees.tuned.helpers import make_additive_rows, make_mixed_frame, reduce_tree_counts
from trees import TunedForestClassifier, TunedForestRegressor, permutation_importance

pytestmark = pytest.mark.usefixtures("few_trees")

FRAME, VALUES = make_mixed_frame(1500, 0)
TEST_FRAME, TEST_VALUES = make_mixed_frame(40, 2)
TASKS = {
    "regression": (TunedForestRegressor, lambda y: y),
    "two values": (TunedForestRegressor, lambda y: np.column_stack([y, -1000 * y])),
    "binary": (TunedForestClassifier, lambda y: np.where(y > 0, "yes", "no")),
    "multiclass": (TunedForestClassifier, lambda y: np.digitize(y, [-2, 2])),
    "two labels": (TunedForestClassifier, lambda y: np.column_stack([y > 0, np.digitize(y, [-2, 2])])),
}


@pytest.fixture(scope="module", params=TASKS)
def task(request):
    """Return a fitted model, and the function that converts `VALUES` to its targets."""
    model_class, convert_targets = TASKS[request.param]
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_tree_counts(monkeypatch)
        model = model_class(random_state=0, n_jobs=1).fit(FRAME, convert_targets(VALUES))
    assert model.n_stages_ == 2
    return model, convert_targets


def list_outputs(result):
    return result if isinstance(result, list) else [result]


def list_votes(model):
    return list_outputs(
        model.predict_proba(TEST_FRAME) if is_classifier(model) else model.predict(TEST_FRAME)
    )


def test_shap_values_add_up_to_the_predictions(task):
    model, _ = task
    explanation = model.explain(TEST_FRAME)
    shap_values = list_outputs(model.shap_values(TEST_FRAME))
    for output, votes in enumerate(list_votes(model)):
        baseline = list_outputs(model.expected_value_)[output]
        assert_allclose(baseline + shap_values[output].sum(axis=1), votes, atol=1e-9)
        assert_array_equal(list_outputs(explanation.votes)[output], votes)
        assert_array_equal(list_outputs(explanation.contributions)[output], shap_values[output])
        assert not shap_values[output][:, -1].any()  # No split uses the unique emails.
    assert_array_equal(explanation.prediction, model.predict(TEST_FRAME))
    assert "baseline" in str(explanation)


def test_model_does_not_depend_on_thread_count(task):
    model, convert_targets = task
    threaded = clone(model).set_params(n_jobs=3).fit(FRAME, convert_targets(VALUES))
    assert threaded.oob_score_ == model.oob_score_
    assert_array_equal(np.hstack(list_votes(threaded)), np.hstack(list_votes(model)))


def test_saved_model_is_identical(task, tmp_path):
    model, convert_targets = task
    model.save(tmp_path / "model")
    assert b"@example.com" not in (tmp_path / "model").read_bytes()
    for loaded in (type(model).load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(np.hstack(list_votes(loaded)), np.hstack(list_votes(model)))
        assert_array_equal(loaded.feature_importances_, model.feature_importances_)
        for name in ("best_params_", "n_stages_", "oob_score_"):
            assert getattr(loaded, name) == getattr(model, name)
        if not is_classifier(model):
            assert_array_equal(loaded.predict_interval(TEST_FRAME), model.predict_interval(TEST_FRAME))
        assert permutation_importance(loaded, FRAME, convert_targets(VALUES), n_repeats=1).oob


def test_permutation_importance_scores_calibrated_predictions(task):
    model, convert_targets = task
    y = convert_targets(TEST_VALUES)
    result = permutation_importance(model, TEST_FRAME, y, n_repeats=1)
    assert result.baseline_score == pytest.approx(model.score(TEST_FRAME, y))


def test_onnx_model_has_the_same_predictions(task):
    reference = pytest.importorskip("onnx.reference")
    from tests.trees.export.helpers import make_feeds

    model, _ = task
    exported = model.to_onnx()
    runners = [reference.ReferenceEvaluator(exported)]
    if importlib.util.find_spec("onnxruntime"):
        runners.append(importlib.import_module("onnxruntime").InferenceSession(exported.SerializeToString()))
    for runner in runners:
        outputs = runner.run(None, make_feeds(exported, TEST_FRAME))
        if is_classifier(model):
            assert np.column_stack(outputs[::2]).squeeze().tolist() == model.predict(TEST_FRAME).tolist()
            outputs = outputs[1::2]
        assert_allclose(np.hstack(outputs), np.hstack(list_votes(model)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("model_class", [TunedForestClassifier, TunedForestRegressor])
def test_sparse_matrix_with_many_outputs_is_learned(model_class):
    X = scipy.sparse.random_array((600, 30), density=0.08, format="csr", rng=0)
    y = (X[:, :4].toarray() > 0) @ 2 ** np.arange(4) if is_classifier(model_class()) else X[:, :4].toarray()
    model = model_class(random_state=0).fit(X, y, sample_weight=1 + np.arange(600) % 3)
    assert model.score(X, y) > 0.6
    assert_array_equal(predict_outputs(model, X), predict_outputs(model, X.toarray()))


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e138, 0), (1, 1e9)])
def test_units_of_the_target_do_not_matter(scale, offset, tmp_path):
    X, y = make_additive_rows(400, 0)
    expected = TunedForestRegressor(random_state=0).fit(X, y)
    TunedForestRegressor(random_state=0).fit(X, y * scale + offset).save(tmp_path / "model")
    model = TunedForestRegressor.load(tmp_path / "model")
    assert model.oob_score_ == pytest.approx(expected.oob_score_, abs=0.05)
    assert np.corrcoef((model.predict(X) - offset) / scale, expected.predict(X))[0, 1] > 0.95


def test_single_row_has_no_validation_results():
    X, y = make_additive_rows(100, 0)
    model = TunedForestRegressor(random_state=0).fit(X, y, sample_weight=np.arange(100) == 7)
    assert np.isnan(model.oob_score_)
    assert_array_equal(model.predict(X), y[7])
    with pytest.raises(ValueError, match="single row or group"):
        model.predict_interval(X)


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        (["links", 0, "scale"], 0.0),
        (["links", 0, "slope"], -1.0),
        (["links"], []),
        (["n_stages"], 0),
        (["best_params", "min_samples_leaf"], None),
        (["row_folds"], None),
    ],
)
def test_invalid_file_entry_is_rejected(key_path, value, tmp_path):
    X, y = make_additive_rows(20, 0)
    TunedForestClassifier(random_state=0).fit(X, y > 0).save(tmp_path / "model")
    header, arrays = read_archive(tmp_path / "model")
    functools.reduce(operator.getitem, key_path[:-1], header["model"])[key_path[-1]] = value
    write_archive(tmp_path / "model", header, arrays)
    with pytest.raises(ValueError, match=key_path[-1]):
        TunedForestClassifier.load(tmp_path / "model")
