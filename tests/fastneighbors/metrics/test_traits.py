"""The table of kernel traits, and the power that a Minkowski metric keeps."""

import math
from typing import get_args

import pytest

from fastneighbors.metrics.distance import EUCLIDEAN, DistanceKernel, L1OrLinf
from fastneighbors.metrics.metric import make_metric
from fastneighbors.metrics.traits import get_traits


@pytest.mark.parametrize("kernel_class", get_args(DistanceKernel.__value__))
def test_every_kernel_class_has_traits(kernel_class):
    assert get_traits(kernel_class(1)).count_words(5) in (3, 5)


def test_kernels_that_are_equal_as_tuples_have_different_traits():
    manhattan = L1OrLinf(is_linf=False)
    assert manhattan == EUCLIDEAN
    assert get_traits(manhattan) != get_traits(EUCLIDEAN)


@pytest.mark.parametrize(("p", "expected"), [(None, 2), (1, 1), (2, 2), (3, 3), (math.inf, math.inf)])
def test_minkowski_metric_keeps_its_power(p, expected):
    assert make_metric("minkowski", p).p == expected


def test_other_metrics_have_no_power():
    assert make_metric("manhattan").p is None
