"""FP8 on the tiny forms of the published transformers, in bf16."""

import re

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from compilefast.bench.models import build, call_kwargs
from compilefast.ops import fp8
from compilefast.passes.fp8 import fp8_blocks
from tests.passes.helpers import compiled

pytestmark = pytest.mark.slow

OTHERS = ("sd35-medium", "pixart", "wan", "qwen-image", "z-image")
IN_A_BLOCK = r"(blocks|layers|refiner)\.\d+\.(attn|attention|ff|feed_forward|proj_|img_mlp|txt_mlp)"


@pytest.mark.parametrize(
    "name", ["flux", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)]
)
def test_only_the_layers_on_the_branches_are_quantised(name, monkeypatch):
    pipe, calls = build(name, dtype=torch.bfloat16, tiny=True), []
    model = pipe.transformer
    with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        pipe(**call_kwargs(name, tiny=True, steps=2, dtype=torch.bfloat16), output_type="latent")
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    leaves, structure = tree_flatten(calls[-1])
    taken = set()

    def function(*tensors):
        inputs = iter(tensors[len(weights) :])
        args, kwargs = tree_unflatten([next(inputs) if torch.is_tensor(x) else x for x in leaves], structure)
        return model(*args, **kwargs)[0]

    def can_afford(nodes):
        names = dict(zip(nodes[0].graph.find_nodes(op="placeholder"), weights, strict=False))
        taken.update(names[node] for node in nodes)
        return True

    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    monkeypatch.setattr(fp8_blocks, "BREAK_EVEN_WIDTH", 0)
    monkeypatch.setattr(fp8_blocks, "can_afford_in_e4m3", can_afford)
    inputs = list(filter(torch.is_tensor, leaves))
    options = {"precision": "fp8", "disable": ["pack_projections"], "relative_error": 0.05}
    compiled(function, list(weights.values()), inputs, **options)

    matrices = {path for path, w in weights.items() if w.ndim == 2 and not any(side % 16 for side in w.shape)}
    expected = {path for path in matrices if re.search(IN_A_BLOCK, path)}
    assert taken <= expected
    # Nothing reads the text stream's last layers, and cross-attention's K and V do not come from a stream.
    assert [path for path in expected - taken if not re.search(r"add_out|txt_mlp|attn2\.to_[kv]", path)] == []
