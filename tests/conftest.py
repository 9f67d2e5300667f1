import gc
import os

import pytest
import torch

from compilefast.ops.compilers import pool
from tests.runtime import pretend_graphs


def pytest_addoption(parser):
    parser.addoption("--engine", default="fused", help="the engine for tests/pipelines; inductor takes hours")
    parser.addoption("--inductor-mode", default="default", help="`lite` generates no kernels, and is quicker")


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        pool.MOST_HELPERS = 0  # the other workers have the cores


def pytest_collection_finish():
    """Or every full collection sweeps all that torch and diffusers made at import."""
    gc.freeze()


@pytest.fixture
def without_tf32(monkeypatch):
    """TF32 would hide a small mistake in its own rounding."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, without_tf32):
    return request.param


@pytest.fixture(
    params=[
        "cpu-graphs",
        pytest.param("cpu", marks=pytest.mark.exhaustive),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device_with_graphs(request, without_tf32, monkeypatch):
    """As `device`, but on the CPU with the static buffers that CUDA graphs would have."""
    if request.param == "cpu-graphs":
        pretend_graphs.install(monkeypatch)
    return request.param.removesuffix("-graphs")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
