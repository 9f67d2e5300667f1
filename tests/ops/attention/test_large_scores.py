"""Every attention kernel on scores so large that fp32 rounds them by more than the softmax can bear."""

import pytest
import torch
import torch.nn.functional as F

from compilefast.ops import dispatch
from compilefast.ops.attention.cross_attention import (
    cross_attention,
    fp8_cross_attention,
    projected_cross_attention,
)
from compilefast.ops.attention.self_attention import guided_self_attention, self_attention
from compilefast.ops.attention.wide_attention import wide_attention

pytestmark = pytest.mark.gpu


def projected(q, k, v, heads, scale):
    identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)
    return projected_cross_attention(q, identity, k, v, heads, scale)


def wide(q, k, v, heads, scale):
    return wide_attention(q, k, v, scale)


# The op, its heads, their size, and the number of keys.
KERNELS = {
    "self-40": (self_attention, 2, 40, 700),
    "self-64": (self_attention, 2, 64, 700),
    "self-72": (self_attention, 2, 72, 700),
    "guided-128": (guided_self_attention, 2, 128, 700),
    "guided": (guided_self_attention, 2, 40, 700),
    "cross": (cross_attention, 2, 80, 77),
    "projected": (projected, 2, 40, 77),
    "projected-wide": (projected, 6, 64, 77),
    "fp8": (fp8_cross_attention, 2, 64, 77),
    "wide": (wide, 1, 512, 700),
}
QUERIES = 700
LARGEST = {torch.float16: 2.0**12, torch.bfloat16: 2.0**50}  # times 15, the largest digit


def operands(name, dtype, signs):
    """Q and K are whole numbers times a power of two, so every score is exact, and so is their order.

    That power changes from query to query, from scores below 1 to the largest that the dtype allows.
    """
    _, heads, size, keys = KERNELS[name]
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randint(-15, 16, (1, rows, heads * size), generator=generator) for rows in (QUERIES, keys))
    if signs == "negative":
        q, k = q.abs(), -k.abs()
    powers = torch.linspace(-22, torch.tensor(LARGEST[dtype]).log2().item(), QUERIES).round()
    v = torch.randn(k.shape, generator=generator)
    return [x.repeat(2, 1, 1).to("cuda", dtype) for x in (q * 2 ** powers[:, None], k * LARGEST[dtype], v)]


def by_pytorch(q, k, v, heads, scale):
    split = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*split, scale=scale).transpose(1, 2).flatten(2)


def by_kernel(name, q, k, v, monkeypatch):
    op, heads, size, _ = KERNELS[name]
    launch, launched = dispatch.launch, []
    monkeypatch.setattr(dispatch, "launch", lambda *args, **kw: launched.append(launch(*args, **kw)))
    output = op(q, k, v, heads, size**-0.5)
    assert launched
    return output


@pytest.mark.parametrize("signs", ["mixed", "negative"])
@pytest.mark.parametrize("dtype", LARGEST, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_each_query_is_right_at_any_magnitude(name, dtype, signs, monkeypatch):
    """An output is rounded twice, in its odds and at the end, so it errs by about one unit of its dtype."""
    _, heads, size, _ = KERNELS[name]
    q, k, v = operands(name, dtype, signs)
    output = by_kernel(name, q, k, v, monkeypatch)
    exact = by_pytorch(*(x.cpu().double() for x in (q, k, v)), heads, size**-0.5)
    errors = (output.float().cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.isfinite().all()
    assert errors.max() <= 2 * torch.finfo(output.dtype).eps


@pytest.mark.parametrize("name", KERNELS)
def test_random_queries_and_keys_near_1e4_give_a_mean_of_the_values(name, monkeypatch):
    _, heads, size, keys = KERNELS[name]
    generator = torch.Generator().manual_seed(1)
    q, k, v = (torch.randn(2, rows, heads * size, generator=generator) for rows in (QUERIES, keys, keys))
    q, k, v = (x.to("cuda", torch.float16) for x in (q * 1e4, k * 1e4, v))
    output = by_kernel(name, q, k, v, monkeypatch)
    exact = by_pytorch(*(x.cpu().double() for x in (q, k, v)), heads, size**-0.5)
    errors = (output.float().cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.isfinite().all()
    # Where the best two scores are within fp32's rounding of each other, either key may win.
    assert errors.quantile(0.99) <= 2 * torch.finfo(output.dtype).eps
