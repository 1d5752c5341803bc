import pytest

from tests.fastneighbors.core.jit.sample_package import write_package


@pytest.fixture
def package(tmp_path):
    """The directory of the sample package, which programs that run in `tmp_path` can import."""
    return write_package(tmp_path)
