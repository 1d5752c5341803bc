"""A KNN model holds its training rows once, in their own precision."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import IVF, KNeighborsClassifier, KNNClassifier
from tests import naive

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(1200, 200), dtype=np.uint8)
IMAGES[:, 0] = 0  # A constant column makes the model keep its rows for a refit.
LABELS = RNG.random(1200) < 0.5
IMAGES[LABELS, 20:] //= 2


def save_and_load(model, path):
    model.save(path)
    return type(model).load(path)


@pytest.mark.filterwarnings("ignore:Neighbor contrast is lost")
@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(),
        KNNClassifier(),
        KNNClassifier(5, scale=None),
        KNNClassifier(5, scale="standard"),
        KNNClassifier(5, scale="standard", metric="cosine", backend=IVF(4, 1)),
        KNNClassifier(5, scale="whiten"),
    ],
    ids=repr,
)
def test_file_holds_bytes_once(model, tmp_path):
    loaded = save_and_load(model.fit(IMAGES, LABELS), tmp_path / "model")
    whitening_bytes = 8 * 200**2 if getattr(model, "scale", None) == "whiten" else 0
    assert (tmp_path / "model").stat().st_size < 1.3 * IMAGES.nbytes + whitening_bytes
    assert_array_equal(loaded.kneighbors(IMAGES[:20] + 0.5), model.kneighbors(IMAGES[:20] + 0.5))


def test_memory_holds_bytes_once_beside_their_codes(tmp_path):
    model = KNNClassifier(5, scale="standard", backend="brute").fit(IMAGES, LABELS)
    for each in (model, save_and_load(model, tmp_path / "model")):
        assert len(pickle.dumps(each)) < 3.5 * IMAGES.nbytes  # The int16 codes take 2 of the 3.


@pytest.mark.parametrize("backend", ["brute", "kdtree"])
def test_unscaled_storage_accepts_batches_of_any_values(backend, tmp_path):
    X = IMAGES[:, 1:15]
    model = KNNClassifier(5, scale="standard", backend=backend).partial_fit(X[:1000], LABELS[:1000])
    batch = X[1000:] + 0.1
    model.partial_fit(batch[:2], LABELS[1000:1002]).partial_fit(batch[2:], LABELS[1002:])
    stds = X[:1000].std(axis=0)
    expected = naive.find_neighbors(np.vstack([X[:1000], batch]) / stds, batch[:9] / stds, 5, "euclidean")
    for each in (model, save_and_load(model, tmp_path / "model")):
        distances, ids = each.kneighbors(batch[:9])
        assert_array_equal(ids, expected[1])
        assert_allclose(distances, expected[0], atol=1e-12)


def test_file_omits_the_coordinates_of_categories(tmp_path):
    frame = pd.DataFrame({"size": RNG.random(5000), "shop": RNG.choice(list("abcdefghijkl"), 5000)})
    model = KNNClassifier(5, scale="standard").fit(frame, frame["size"] > 0.5)
    loaded = save_and_load(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 30 * len(frame)  # The 13 coordinates would take 104 bytes.
    assert_array_equal(loaded.kneighbors(frame[:50]), model.kneighbors(frame[:50]))
