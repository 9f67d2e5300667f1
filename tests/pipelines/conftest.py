import functools

import pytest
import torch._inductor

from tests.pipelines.twins import Twins


@pytest.fixture
def twins(device, request):
    options = {"engine": request.config.getoption("--engine")}
    if options["engine"] == "inductor":
        options["inductor_config"] = torch._inductor.list_mode_options(
            request.config.getoption("--inductor-mode")
        )
    return functools.partial(Twins, device=device, **options)
