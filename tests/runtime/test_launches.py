"""Which regions and decodes get a CUDA graph, at full size."""

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock

from compilefast.graph.record import record
from compilefast.ops.dispatch import Card
from compilefast.options import Options
from compilefast.runtime import launches
from compilefast.runtime.program import build_program


@pytest.mark.parametrize(
    ("kind", "tokens", "is_short"),
    [
        (FluxTransformerBlock, 4096, True),
        (FluxSingleTransformerBlock, 4096, False),
        (FluxSingleTransformerBlock, 1024, True),
        (FluxTransformerBlock, 16384, False),
    ],
)
def test_a_flux_block_whose_launches_would_keep_an_h100_waiting(kind, tokens, is_short):
    with torch.device("meta"):
        block = kind(3072, 24, 128).eval()
        inputs = [torch.empty(size) for size in ((1, tokens, 3072), (1, 512, 3072), (1, 3072))]
        inputs += [torch.empty(512 + tokens, 128) for _ in range(2)]
    weights = list(block.parameters())
    recording = record(lambda *tensors: block(*tensors[:3], tensors[3:]), weights, inputs)
    assert build_program(recording, weights, inputs, (), Options(), in_loop=True).is_short == is_short


def test_attention_counts_by_its_keys():
    q, k = torch.empty(2, 3, 5, 8, device="meta"), torch.empty(2, 3, 7, 8, device="meta")
    graph = record(torch.nn.functional.scaled_dot_product_attention, [], [q, k, k]).graph
    assert launches.operations_in(graph) == 2 * 2 * (2 * 3 * 5 * 7 * 8)


@pytest.mark.parametrize(("capability", "is_short"), [((9, 0), True), ((8, 9), False)])
def test_a_slower_card_hides_more_launches(capability, is_short, monkeypatch):
    monkeypatch.setattr(launches, "card", lambda _: Card(capability, 128))
    decode_at_512_px = {"operations": 2.5e12, "launches": 108, "in_loop": False}
    assert launches.is_short(**decode_at_512_px, gpu=torch.device("cuda", 0)) == is_short
