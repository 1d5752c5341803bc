import functools

import pytest

from tests.serialization.models import BUILDERS


@functools.cache
def _build_model(name):
    return BUILDERS[name]()


@pytest.fixture(params=BUILDERS)
def model(request):
    """A fitted model that tests share and must not modify."""
    return _build_model(request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def save_and_load(path):
    def round_trip(model):
        model.save(path)
        return type(model).load(path)

    return round_trip
