"""The kernels on a GPU, at the published models' shapes."""

from unittest import mock

import pytest
import torch

from compilefast.ops import dispatch
from compilefast.ops.precompile import compile_kernels
from tests.ops import cases, catalog
from tests.ops.cases import Draw, check_kernel
from tests.ops.catalog import model_cases
from tests.ops.fp8 import cases as fp8_cases

pytestmark = pytest.mark.gpu

MODEL_CASES = model_cases(64)
# The other dtypes and the odd shapes each cost a compilation, so they get one case of each kind.
ONE_OF_EACH = {name.split("-")[0]: case for name, case in reversed(MODEL_CASES.items())}
ODD_CASES = {name.split("-")[0]: case for name, case in catalog.ODD_CASES.items()}
VAE_CASES = {name: case for name, case in MODEL_CASES.items() if "group_norm-(1," in name}


def check_repeatable(call):
    """Accurate, and the same bits from each replay of a CUDA graph, where launches overlap most."""
    expected = check_kernel(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = [call() for _ in range(3)]
    for _ in range(3):
        graph.replay()
        assert all(all(map(torch.equal, outputs, expected)) for outputs in replayed)


def test_kernels_can_run():
    assert dispatch.why_no_kernels(torch.device("cuda")) is None


@pytest.mark.parametrize("index", range(len(MODEL_CASES)), ids=list(MODEL_CASES))
def test_fp16_and_a_new_size_compiles_nothing(index):
    call = list(MODEL_CASES.values())[index](Draw("cuda", torch.float16))
    compile_kernels([call])
    check_repeatable(call)
    with mock.patch("triton.knobs.runtime.jit_cache_hook", side_effect=AssertionError("compiled again")):
        for side in (25, 104):
            check_kernel(list(model_cases(side).values())[index](Draw("cuda", torch.float16)))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_bf16(name):
    check_repeatable(ONE_OF_EACH[name](Draw("cuda", torch.bfloat16)))


@pytest.mark.parametrize("name", [*VAE_CASES, "skip_layer_norm", "linear_geglu", "interleave"])
def test_fp32(name):
    check_repeatable((VAE_CASES | ONE_OF_EACH)[name](Draw("cuda", torch.float32)))


@pytest.mark.parametrize("name", ODD_CASES)
def test_odd_shapes_and_strides(name):
    check_kernel(ODD_CASES[name](Draw("cuda", torch.float16, sliced=1)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_large_mean(dtype):
    check_kernel(cases.group_norm_call(Draw("cuda", dtype), (2, 64, 64, 512), mean=300.0))
    check_kernel(cases.skip_layer_norm_call(Draw("cuda", dtype), (2, 64, 320), mean=300.0))


def test_a_chain_of_dependent_launches_waits_for_its_inputs():
    draw = Draw("cuda", torch.float16)
    shape = (2, 32, 32, 640)
    calls = [build(draw, shape) for build in (cases.skip_group_norm_call, cases.skip_layer_norm_call)]
    calls += [cases.linear_geglu_call(draw, shape, width=640), cases.bias_residual_call(draw, shape)]

    calls += [
        fp8_cases.fp8_feed_forward_call(draw, shape),
    ]

    def chain(after_each):
        x = calls[0].args[0]
        for call in calls * 5:
            x = call._replace(args=(x, *call.args[1:]))()[0]
            after_each()
        return x

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert torch.equal(replayed, expected)


def test_indexes_past_2_to_the_31():
    """The last of many images comes out as it does alone. One test, to hold one such batch at a time."""
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free GPU memory")
    draw = Draw("cuda", torch.float16)
    shape = (1650, 32, 32, 1280)
    builders = [
        lambda: cases.group_norm_call(draw, shape),
        lambda: cases.skip_group_norm_call(draw, shape),
        lambda: cases.skip_layer_norm_call(draw, shape),
        lambda: cases.bias_residual_call(draw, shape),
        lambda: cases.geglu_call(draw, shape),
        lambda: cases.linear_geglu_call(draw, (1650, 1024, 320)),
        lambda: fp8_cases.fp8_projection_call(draw, (1650, 1024, 320), 1280),
        lambda: cases.attention_call(draw, 1650, 1024, 20, 64),
        lambda: cases.attention_call(draw, 1650, 4096, 8, 40, depth=320),
        lambda: cases.interleave_call(draw, (1650, 16, 16, 1280)),
    ]
    for build in builders:
        check_last_image(build())
        torch.cuda.empty_cache()


def check_last_image(call):
    images = len(call.args[0])
    last = call._replace(
        args=[arg[-1:] if torch.is_tensor(arg) and len(arg) == images else arg for arg in call.args]
    )
    with dispatch.references_only():
        references = last()
    for output, reference, exact in zip(call(), references, cases.exact_outputs(last), strict=True):
        assert output.numel() > 2**31
        assert cases.relative_error(output[-1:], exact) <= 2 * cases.relative_error(reference, exact)
