"""A capture disturbs no other thread or library, and none of them disturbs it."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import compilefast
from compilefast.backend import backend
from tests.pipelines.twins import TOLERANCE, distance, image, tiny
from tests.runtime.models import all_the_while, in_eager, layers, memory_capped, release_memory

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]
GIB = 2**30


def test_work_on_pytorchs_streams_stays_out_of_our_graphs():
    model = compilefast.compile(layers(40), strict=True)
    streams = [torch.cuda.Stream() for _ in range(32)]  # all that there are
    counters, rounds = torch.zeros(32, dtype=torch.int64, device="cuda"), []
    inputs = [torch.randn(rows, 64, device="cuda") for rows in (1, 2, 3)]
    torch.cuda.synchronize()

    def count():
        for stream, counter in zip(streams, counters, strict=True):
            with torch.cuda.stream(stream):
                counter.add_(1)
        rounds.append(None)

    with all_the_while(count):
        for x in inputs:
            model(x)
    torch.cuda.synchronize()
    assert counters.tolist() == [len(rounds)] * 32
    for x in inputs:
        assert_close(model(x), in_eager(model, x), rtol=1e-3, atol=1e-3)
    assert counters.tolist() == [len(rounds)] * 32
    assert compilefast.stats(model).captures == 3


def test_another_thread_draws_random_numbers_as_if_alone():
    model, drawn = compilefast.compile(layers(4), strict=True, max_graphs=64), []
    inputs = [torch.ones(rows, 64, device="cuda") for rows in range(1, 41)]
    torch.cuda.manual_seed(5)
    with all_the_while(lambda: drawn.append(torch.randn(4, device="cuda"))):
        for x in inputs:
            for _ in range(5):  # or recording would stop, as it does not pay
                model(x)
    torch.cuda.manual_seed(5)
    assert torch.equal(torch.stack(drawn), torch.stack([torch.randn(4, device="cuda") for _ in drawn]))
    assert compilefast.stats(model).captures == len(inputs)


@pytest.mark.parametrize("first_user", ["a model that is restored", "eager code"])
def test_a_graph_keeps_its_cublas_workspace(first_user):
    """Few rows over a long sum make cuBLAS split the sum, and keep the parts in the stream's workspace."""
    torch._C._cuda_clearCublasWorkspaces()
    inputs = [torch.randn(16, 2**15, device="cuda", dtype=dtype) for dtype in (torch.half, torch.float)]
    other, model = torch.nn.Linear(8, 8, device="cuda"), torch.nn.Linear(2**15, 64, device="cuda")
    with torch.no_grad():
        for x in inputs:
            model.to(x), other.to(x)
            if first_user == "eager code":
                for _ in range(32):
                    with torch.cuda.stream(torch.cuda.Stream()):
                        in_eager(model, x)
            else:
                compilefast.compile(other, strict=True)(x[:, :8].contiguous())
                for _ in range(31):  # PyTorch's streams come round again
                    torch.cuda.Stream()
            expected = compilefast.compile(model, strict=True)(x)
            compilefast.restore(other)
            torch._C._cuda_clearCublasWorkspaces()  # as Inductor and others do
            release_memory()
            bystanders = [torch.ones(2**23, device="cuda") for _ in range(8)]
            assert torch.equal(model(x), expected)
            assert all(tensor.eq(1).all() for tensor in bystanders)
            compilefast.restore(model)


def test_a_failed_capture_leaves_the_allocator_and_the_generator_working(caplog):
    def inverse(x):
        return torch.linalg.inv(x * 2) + 1  # it reads its status on the host, which no capture allows

    compiled, x = torch.compile(inverse, backend=backend), torch.eye(8, device="cuda")
    for _ in range(3):
        assert_close(compiled(x), inverse(x))
    assert "without a CUDA graph" in caplog.text
    release_memory()
    reserved = torch.cuda.memory_reserved()
    torch.randn(GIB // 4, device="cuda")
    release_memory()
    assert torch.cuda.memory_reserved() == reserved


def test_a_capture_can_have_the_memory_that_is_cached():
    model, x = layers(2, 1024), torch.randn(2**16, 1024, device="cuda")
    release_memory()
    cached = [torch.empty_like(x) for _ in range(16)]
    del cached
    with memory_capped(torch.cuda.memory_reserved() + x.nbytes // 2):
        compilefast.compile(model)(x)
    stats = compilefast.stats(model)
    assert (stats.captures, stats.fallbacks) == (1, {})


@pytest.mark.parametrize("is_warm", [True, False])
def test_the_callers_own_graph(is_warm):
    model, x, graph = layers(), torch.randn(8, 64, device="cuda"), torch.cuda.CUDAGraph()
    model(x)
    compilefast.compile(model)
    if is_warm:
        model(x)
    with torch.cuda.graph(graph):
        output = model(x)
    assert compilefast.stats(model).fast_calls == 2 * is_warm
    model(x + 1)
    compilefast.restore(model)
    x.normal_()
    model[0].weight.mul_(2)
    graph.replay()
    assert_close(output, model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators(setting):
    program = f"from {__name__} import check_two_sizes; check_two_sizes()"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def check_two_sizes():
    torch.backends.cudnn.allow_tf32 = False
    eager, fast = tiny("controlnet", "cuda"), compilefast.compile(tiny("controlnet", "cuda"), strict=True)
    for width in (64, 48, 64):
        assert distance(*(image(pipe, "controlnet", width=width) for pipe in (eager, fast))) < TOLERANCE
    has_graphs = torch.cuda.get_allocator_backend() == "native"
    assert (compilefast.stats(fast).captures > 0) == has_graphs
    compilefast.restore(fast)


@pytest.mark.parametrize(
    ("switch", "dtype"),
    [
        ("allow_fp16_accumulation", torch.float16),
        ("allow_fp16_reduced_precision_reduction", torch.float16),
        ("allow_bf16_reduced_precision_reduction", torch.bfloat16),
        ("allow_tf32", torch.float32),
    ],
)
def test_matmul_switches_take_effect(switch, dtype, monkeypatch):
    x = torch.randn(64, 2**14, device="cuda", dtype=dtype)
    model = compilefast.compile(torch.nn.Linear(2**14, 256, bias=False).to(x).requires_grad_(False))
    for value in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, switch, value)
        for _ in range(2):
            assert torch.equal(model(x), in_eager(model, x))
    assert compilefast.stats(model).captures == 2
