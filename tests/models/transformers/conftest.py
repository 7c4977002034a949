from functools import cache

import pytest
from transformers.utils import is_torchvision_available

from tests.support.architectures import make_checkpoint


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchvision") and not is_torchvision_available():
        pytest.skip("it needs torchvision, which `make test-cuda` installs")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(model_type)` is the folder of a tiny checkpoint, which tests must not change."""
    return cache(lambda name: make_checkpoint(name, tmp_path_factory.mktemp(name)))
