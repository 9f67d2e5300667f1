"""What the catalogue's cases do not reach: the op's own choice of kernel or cuDNN, and very large batches."""

import pytest
import torch

from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.norm.moments import measure
from compilefast.ops.norm.normalize import normalize
from tests.ops.cases import Draw, check_kernel, relative_error
from tests.ops.conv import cases as conv_cases

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(2, 64, 64, 320), (1, 64, 64, 320), (2, 13, 19, 1280), (3, 9, 11, 1280)])
def test_the_chosen_plan(shape):
    check_kernel(conv_cases.conv_call(Draw("cuda", torch.float16), shape, shape[3], add=(320, 640)))


def test_indexes_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free GPU memory")
    draw = Draw("cuda", torch.float16)
    x, weight, vector = draw(2060, 64, 64, 8), draw(256, 3, 3, 8), draw(256)

    def last_images(x):
        y, moments = conv_gemm(x, weight, vector)
        normed = normalize(y, moments, None, None, vector, vector, 32, 1e-5, True)[-1].clone()
        y, moments = measure(y, vector)
        return normed, normalize(y, moments, None, None, vector, vector, 32, 1e-5, True)[-1].clone()

    for in_batch, alone in zip(last_images(x), last_images(x[-1:]), strict=True):
        assert relative_error(in_batch, alone.double()) < 1e-3
