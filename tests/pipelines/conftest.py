import functools

import pytest

from tests.pipelines.twins import Twins


@pytest.fixture
def twins(device, request):
    return functools.partial(Twins, device=device, engine=request.config.getoption("--engine"))
