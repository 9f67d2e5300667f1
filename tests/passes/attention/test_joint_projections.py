from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compilefast.ops.attention import joint_projections
from tests.passes.attention.spellings import library_rms
from tests.passes.helpers import randn, step_ops

TEXT, IMAGE, SIZE, WIDTH = 3, 5, 8, 16


def block(packed=False, biased=True, text_first=True, keeps_values=False):
    def project(x, weight, bias):
        if packed:
            return F.linear(x, weight, bias if biased else None).chunk(3, -1)
        return [
            F.linear(x, w, b if biased else None) for w, b in zip(weight.chunk(3), bias.chunk(3), strict=True)
        ]

    def function(text_weight, image_weight, bias, gain, out, text, image):
        streams = [project(image, image_weight, bias), project(text, text_weight, -bias)]
        pairs = zip(*(streams[::-1] if text_first else streams), strict=True)
        q, k, v = (torch.cat([x.unflatten(-1, (-1, SIZE)) for x in pair], 1) for pair in pairs)
        heads = (x.transpose(1, 2) for x in (library_rms(q, gain), library_rms(k, gain), v))
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        results = [F.linear(x, out, bias[:WIDTH] if biased else None) for x in mixed.split([TEXT, IMAGE], 1)]
        return [*results, streams[0][2] * 2] if keeps_values else results

    return function


def ops_of(function, batch, **options):
    weights = randn((3 * WIDTH, WIDTH), (3 * WIDTH, WIDTH), (3 * WIDTH,), (SIZE,), (WIDTH, WIDTH))
    return step_ops(function, weights, randn((batch, TEXT, WIDTH), (batch, IMAGE, WIDTH)), **options)


@pytest.mark.parametrize("disable", [(), ("pack_projections",)])
@pytest.mark.parametrize("options", [{}, {"packed": True}, {"biased": False}, {"text_first": False}])
def test_values_are_written_where_attention_reads_them(options, disable):
    ops = ops_of(block(**options), 1, disable=disable)
    is_packed = options.get("packed") or not disable
    assert (ops["linear_to_tokens"], ops["linear"], ops["norm_rope"]) == (2, 2 if is_packed else 6, 1)
    assert "cat" not in ops and "linear_of_tokens" not in ops


@pytest.mark.parametrize(
    ("batch", "options", "conditioning"), [(2, {}, ()), (1, {"keeps_values": True}, ()), (1, {}, (0,))]
)
def test_values_near_miss(batch, options, conditioning):
    assert "linear_to_tokens" not in ops_of(block(**options), batch, conditioning=conditioning)


@pytest.mark.parametrize("biased", [False, True])
def test_a_larger_batch_is_read_image_by_image(biased):
    with mock.patch.object(joint_projections, "MIN_TOKENS", IMAGE):
        assert ops_of(block(biased=biased), 3)["linear_of_tokens"] == 2


def test_a_slice_of_channels_is_one_matrix():
    assert step_ops(lambda w, x: F.linear(x[..., :4], w), randn((4, 4)), randn((2, 3, 8))) == {"linear": 1}
