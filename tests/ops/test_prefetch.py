"""Which bytes of the next weight a kernel asks for, and that asking changes no result."""

import functools

import pytest
import torch

from compilefast.ops.attention.cross_attention import cross_attention, projected_cross_attention
from compilefast.ops.conv.winograd_conv import PLAIN, winograd_input
from compilefast.ops.linear.linear_geglu import linear_geglu
from compilefast.ops.norm.layer_norm import layer_norm
from compilefast.ops.norm.moments import measure
from compilefast.ops.norm.normalize import normalize
from compilefast.ops.prefetch import Request, Upcoming, request_for, share_of
from tests.ops.cases import Draw, attention_call

WEIGHT = torch.zeros(24, 3, 3, 64, dtype=torch.float16)
MATRIX = WEIGHT.view(24, 576)


def offsets_of(weight, rows):
    """Of the bytes that the kernels of all turns ask for, from the start of the storage."""
    requests = [share_of(Upcoming(weight, rows, turn), 400 * rows) for turn in range(9)]
    return sorted(
        address - WEIGHT.data_ptr() + row * stride + byte
        for address, count, stride, size in requests
        for row in range(count)
        for byte in range(size)
    )


@pytest.mark.parametrize(
    ("weight", "rows"),
    [
        (MATRIX, 24),
        (MATRIX[5:, 64:264], 19),
        (WEIGHT.permute(0, 3, 1, 2), 24),
        (MATRIX.view(4, 6, 576).transpose(1, 2), 24),
    ],
)
def test_the_turns_ask_for_each_byte_of_the_weight_once_and_for_no_other(weight, rows):
    elements = torch.arange(WEIGHT.numel()).as_strided(weight.shape, weight.stride(), weight.storage_offset())
    expected = sorted(2 * element + byte for element in elements.flatten().tolist() for byte in (0, 1))
    assert offsets_of(weight, rows) == expected


def test_a_turn_takes_whole_lines_from_the_start_of_every_row():
    assert share_of(Upcoming(MATRIX, 24, 1), 400 * 24) == (MATRIX.data_ptr() + 384, 24, 1152, 384)
    assert share_of(Upcoming(MATRIX, 24, 0), 255 * 24) == Request()


@pytest.mark.parametrize(
    "weight", [MATRIX[:, 1:129], MATRIX[:, ::2], WEIGHT[:, :2], MATRIX[:, :1].expand(24, 64)]
)
def test_a_weight_without_aligned_rows_is_not_asked_for(weight):
    assert offsets_of(weight, 24) == []


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 1283, 10240])
def test_asking_changes_no_bit(rows):
    draw = Draw("cuda", torch.float16)
    x, vector, upcoming = draw(2, 5, 7, 640), draw(640), Upcoming(draw(rows, 1280), rows, 0)
    assert request_for(upcoming).rows == rows
    calls = [
        functools.partial(layer_norm, x, vector, vector, 1e-5),
        functools.partial(normalize, *measure(x), None, None, vector, vector, 32, 1e-5, True),
        functools.partial(normalize, *measure(x), None, None, vector, vector, 64, 1e-5, True),
        functools.partial(winograd_input, x, PLAIN),
        functools.partial(linear_geglu, x, draw(256, 640, std=0.04), None),
        functools.partial(cross_attention, *attention_call(draw, 2, 70, 8, 80).args),
        functools.partial(projected_cross_attention, *attention_call(draw, 2, 70, 10, 64, depth=640).args),
    ]
    for call in calls:
        assert torch.equal(call(upcoming=upcoming), call())
