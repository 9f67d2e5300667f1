"""Trained models have activations that random weights never give."""

import pytest
import torch
from diffusers.models.attention_processor import Attention

import compilefast


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("heads", "size"), [(8, 40), (5, 64), (1, 512)])
def test_attention_is_finite_where_pytorchs_is(heads, size, dtype):
    torch.manual_seed(0)
    layer = Attention(heads * size, heads=heads, dim_head=size).to("cuda", dtype).requires_grad_(False)
    for projection in (layer.to_q, layer.to_k):
        projection.weight.mul_(15000)
    x = torch.randn(2, 1024, heads * size, device="cuda", dtype=dtype)
    assert layer(x).isfinite().all()
    assert compilefast.compile(layer, strict=True)(x).isfinite().all()
    assert compilefast.stats(layer).rewrites["self_attention"] == 1
