"""The kernels while another process uses the GPU, which then suspends them half way."""

import subprocess
import sys
import time

import pytest
import torch

from tests.ops.cases import Draw
from tests.ops.catalog import model_cases

pytestmark = pytest.mark.gpu

ONE_OF_EACH = {name.split("-")[0]: case for name, case in reversed(model_cases(96).items())}
RIVAL = """
import torch
x = torch.ones(4096, 4096, device="cuda", dtype=torch.float16)
(x @ x).sum().item()
print("busy", flush=True)
while True:
    x @ x
"""


@pytest.fixture(scope="module")
def rival():
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            yield
        finally:
            process.kill()


def as_bytes(outputs):
    return [output.contiguous().view(torch.uint8) for output in outputs]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_bits_stay_the_same(name, rival):
    call = ONE_OF_EACH[name](Draw("cuda", torch.float16))
    expected = as_bytes(call())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = [call() for _ in range(10)]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    end = time.monotonic() + 1
    while time.monotonic() < end:
        graph.replay()
        for outputs in replayed:
            for found, wanted in zip(as_bytes(outputs), expected, strict=True):
                differences += (found != wanted).any()
    assert differences.item() == 0
