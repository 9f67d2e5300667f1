"""The passes on the tiny forms of the published transformers, in bf16 and with peft's LoRAs."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from compilefast.bench.models import build, call_kwargs
from tests.passes.helpers import compiled

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow


def adapted_call(name):
    """The transformer with a LoRA on every linear layer, and the arguments of its last call."""
    pipe, calls = build(name, dtype=torch.bfloat16, tiny=True), []
    model = pipe.transformer
    with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        pipe(**call_kwargs(name, tiny=True, steps=2, dtype=torch.bfloat16), output_type="latent")
    layers = [path for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    config = peft.LoraConfig(r=8, lora_alpha=4, target_modules=layers, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model).eval(), calls[-1]


def program_of(model, call, **options):
    weights, (leaves, structure) = [*model.parameters(), *model.buffers()], tree_flatten(call)

    def function(*tensors):
        inputs = iter(tensors[len(weights) :])
        args, kwargs = tree_unflatten([next(inputs) if torch.is_tensor(x) else x for x in leaves], structure)
        return model(*args, **kwargs)[0]

    return compiled(function, weights, list(filter(torch.is_tensor, leaves)), relative_error=0.03, **options)


OTHERS = ("sd35-medium", "pixart", "wan", "qwen-image", "z-image")


@pytest.mark.parametrize(
    "name", ["flux", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)]
)
def test_every_lora_is_taken_and_the_other_passes_lose_nothing(name):
    model, call = adapted_call(name)
    merged, unmerged = (program_of(model, call, disable=off).rewrites for off in ([], ["merge_lora"]))
    # Nothing reads the text stream's last layers, so they are gone before any LoRA is looked for.
    layers = sum(isinstance(layer, peft.tuners.lora.LoraLayer) for layer in model.modules())
    assert layers - 3 <= merged["merge_lora"] == unmerged["low_rank"] <= layers
    assert not {"low_rank", "gemm_residual"} & set(merged)  # the adds are left to the norms
    for other in ("norm_rope", "modulated_norm", "gated_residual"):
        assert merged.get(other) == unmerged.get(other)
    activation = "swiglu" if name == "z-image" else "gelu_gemm"
    assert merged[activation] == unmerged[activation] >= 2
