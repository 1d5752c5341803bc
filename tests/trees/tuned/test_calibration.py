"""The fit of probability links, and the contributions that they rescale."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from trees.model.link import ProbabilityLink
from trees.tuned.calibration import fit_link

LINK = ProbabilityLink(slope=2.0, scale=0.2, intercepts=np.array([0.3, 0.0, -0.5]))


def test_fit_recovers_the_link_from_weighted_rows():
    rng = np.random.default_rng(0)
    means = rng.dirichlet([1, 1, 1], 1000)
    expected = LINK.compute_probabilities(means)
    labels = np.tile([0, 1, 2], 1000)
    link = fit_link(means.repeat(3, axis=0), labels, expected.ravel(), expected.mean(axis=0))
    assert_allclose(link.compute_probabilities(means), expected, atol=0.02)


@pytest.mark.parametrize("magnitude", [0.0, 1e-9, 0.1, 100.0])
def test_contributions_add_up_to_the_change_in_probabilities(magnitude):
    contributions = magnitude * np.random.default_rng(0).standard_normal((50, 4, 3))
    baseline = np.array([0.5, 0.3, 0.2])
    changes = LINK.compute_probabilities(baseline + contributions.sum(axis=1))
    changes -= LINK.compute_probabilities(baseline)
    rescaled = LINK.rescale_contributions(contributions, baseline)
    assert_allclose(rescaled.sum(axis=1), changes, atol=1e-13)
    assert_allclose(rescaled.sum(axis=2), 0, atol=1e-13)


def test_contributions_that_cancel_are_scaled_by_the_derivative():
    baseline = np.array([0.5, 0.3, 0.2])
    change = np.array([1e-6, -3e-6, 2e-6])
    rescaled = LINK.rescale_contributions(np.array([[change, -change]]), baseline)
    expected = LINK.compute_probabilities(baseline + change) - LINK.compute_probabilities(baseline)
    assert_allclose(rescaled[0], [expected, -expected], rtol=1e-4)
