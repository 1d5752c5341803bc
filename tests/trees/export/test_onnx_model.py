"""`to_onnx` for each kind of model and target."""

import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from onnx.reference import ReferenceEvaluator
from sklearn.exceptions import NotFittedError

import trees
from tests.trees.export.helpers import assert_same_predictions
from trees import DecisionTreeClassifier, DecisionTreeRegressor, RandomForestClassifier, RandomForestRegressor
from trees.export import graph
from trees.export.ensembles import MAX_DEPTH

MODELS = [
    f"{prefix}{task}"
    for prefix in ("DecisionTree", "RandomForest", "ExtraTrees")
    for task in ("Classifier", "Regressor")
]


def make_table(row_count, seed=0):
    """Return a frame with each type of split, and a target that depends on every column."""
    rng = np.random.default_rng(seed)
    codes = {name: rng.integers(count, size=row_count) for name, count in [("a", 5), ("b", 40), ("c", 150)]}
    X = pd.DataFrame({name: [f"{name}{code}" for code in values] for name, values in codes.items()})
    X["d"] = [f"d{code}" for code in rng.integers(100, size=row_count)]
    X["number"] = rng.normal(size=row_count)
    X["large"] = 1.7e9 + rng.integers(50, size=row_count)  # float32 cannot tell these apart.
    y = sum(np.sin(values) for values in codes.values()) + X["number"] + np.cos(X["large"] / 5)
    y += X["d"].str[1:].astype(int) % 2
    return X.mask(rng.random(X.shape) < 0.05), y.to_numpy()


def make_test_rows():
    X, _ = make_table(300, seed=1)
    for offset, name in enumerate("abcd"):
        X.loc[offset::10, name] = "unseen"
    return X


@pytest.mark.parametrize("name", MODELS)
def test_exported_model_gives_the_same_predictions(run_model, name):
    X, y = make_table(2500)
    y = np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])] if "Classifier" in name else y
    model = getattr(trees, name)(**{} if "Decision" in name else {"n_estimators": 18}, random_state=0).fit(
        X, y
    )
    exported = assert_same_predictions(run_model, model, make_test_rows())
    assert [value.name for value in exported.graph.input] == list(X.columns)


def test_reference_runtime_gives_the_same_predictions():
    X, y = make_table(2500)
    model = RandomForestClassifier(18, max_leaf_nodes=20, random_state=0).fit(X, y > 0)

    def run_reference(exported, feeds):
        return ReferenceEvaluator(exported).run(None, feeds)

    assert_same_predictions(run_reference, model, make_test_rows()[:60])


def test_classes_that_tie_up_to_rounding_give_the_same_label(run_model):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    model = RandomForestClassifier(20, min_samples_split=4, random_state=0).fit(
        X[:300], rng.integers(2, size=300)
    )
    assert (np.abs(model.predict_proba(X)[:, 0] - 0.5) < 1e-12).sum() > 10
    assert_same_predictions(run_model, model, X)


@pytest.mark.parametrize("cls", [RandomForestClassifier, RandomForestRegressor])
def test_several_outputs(run_model, cls):
    X, y = make_table(600)
    Y = np.column_stack([y > 0, np.digitize(y, [-1, 0, 1]), X["number"] > 0])
    model = cls(17, min_samples_leaf=2, random_state=0).fit(X, Y)
    assert_same_predictions(run_model, model, make_test_rows())


@pytest.mark.parametrize(
    "labels",
    [[False, True], [-3, 2**62], np.array([1, 2**64 - 1], np.uint64), [1.0, 2.0], ["é", ""], np.int8([1, 2])],
    ids=str,
)
def test_labels_keep_their_values(run_model, labels):
    X = np.arange(10.0)[:, None]
    assert_same_predictions(run_model, DecisionTreeClassifier().fit(X, np.resize(labels, 10)), X)


@pytest.mark.parametrize("cls", [RandomForestClassifier, RandomForestRegressor])
def test_single_leaf_trees_among_others(run_model, cls):
    X = np.arange(6.0)[:, None]
    model = cls(30, max_samples=3, random_state=0).fit(X, [0, 0, 0, 0, 0, 1])
    assert {1, 2} == {tree.get_n_leaves() for tree in model.estimators_}
    assert_same_predictions(run_model, model, np.r_[X, [[np.nan]]])


@pytest.mark.parametrize("cls", [DecisionTreeClassifier, RandomForestRegressor])
def test_model_without_splits(run_model, cls):
    X = pd.DataFrame({"text": list("abcd"), "number": 1.5})
    assert_same_predictions(run_model, cls().fit(X, [7] * 4), X)


def test_sparse_training_table_gives_one_dense_input(run_model):
    X = scipy.sparse.random_array((200, 300), density=0.02, rng=0, format="csr")
    model = RandomForestRegressor(3, random_state=0).fit(X, X.sum(axis=1))
    assert_same_predictions(run_model, model, X.toarray())


def test_warm_start_with_more_categories_than_a_set_holds(run_model):
    codes = np.arange(2000)
    first, second = (pd.DataFrame({"store": [f"s{code}" for code in codes % count]}) for count in (6, 100))
    model = RandomForestRegressor(3, warm_start=True, random_state=0).fit(first, codes % 6 % 4)
    model.set_params(n_estimators=6).fit(second, codes % 100 % 7)
    assert_same_predictions(run_model, model, second[:100])


def test_size_limit_is_enforced_on_the_serialized_size(monkeypatch):
    model = RandomForestRegressor(3, random_state=0).fit(*make_table(2000))
    size = model.to_onnx().ByteSize()
    monkeypatch.setattr(graph, "MAX_MODEL_BYTES", size + 1000)
    model.to_onnx()
    for limit in (size - 1, size // 100):
        monkeypatch.setattr(graph, "MAX_MODEL_BYTES", limit)
        with pytest.raises(ValueError, match=r"protobuf limits its size .* lower n_estimators"):
            model.to_onnx()


def test_depth_is_limited_to_what_the_runtime_loads(run_model):
    X = np.arange(MAX_DEPTH + 2.0)[:, None]
    y = np.arange(len(X)) % 2
    with pytest.raises(ValueError, match="Set max_depth to at most 5,000"):
        DecisionTreeClassifier().fit(X, y).to_onnx()
    assert_same_predictions(run_model, DecisionTreeClassifier(max_depth=MAX_DEPTH).fit(X, y), X[::100])


def test_unfitted_model_is_rejected():
    with pytest.raises(NotFittedError):
        RandomForestClassifier().to_onnx()


def test_missing_onnx_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    for name in [name for name in sys.modules if name.startswith("trees.export.")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match="extra 'onnx'"):
        DecisionTreeRegressor().fit([[0], [1]], [0, 1]).to_onnx()
