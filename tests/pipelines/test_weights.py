"""Every way of changing weights is followed, on the fast path."""

import copy

import pytest
import torch
from torch import nn

from tests.pipelines.twins import image


def scaled_layers(pipe):
    """A layer whose weight is packed, one that is hoisted, one converted to NHWC, and so on."""
    block = pipe.unet.down_blocks[0].attentions[0].transformer_blocks[0]
    return [
        block.attn1.to_v,
        block.attn2.to_v,
        pipe.unet.conv_in,
        pipe.text_encoder.get_input_embeddings(),
        pipe.vae.decoder.conv_out,
    ]


def load(layer, weight, assign):
    layer.load_state_dict({"weight": weight}, strict=False, assign=assign)


WRITES = {
    "in place": lambda layer, weight: layer.weight.copy_(weight),
    "through data": lambda layer, weight: layer.weight.data.copy_(weight),
    "new data": lambda layer, weight: setattr(layer.weight, "data", weight),
    "new parameter": lambda layer, weight: setattr(layer, "weight", nn.Parameter(weight)),
    "through the state dict": lambda layer, weight: layer.state_dict()["weight"].copy_(weight),
    "load_state_dict": lambda layer, weight: load(layer, weight, assign=False),
    "load_state_dict with assign": lambda layer, weight: load(layer, weight, assign=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.slow
def test_writes(twins, write):
    def negate(*indices):
        return lambda pipe: [
            write(layer, -layer.weight) for layer in map(scaled_layers(pipe).__getitem__, indices)
        ]

    twins("sd15").check_changes(*map(negate, range(5)), undo=negate(*range(5)))


def test_a_state_dict_that_is_kept_stays_live(twins):
    pair = twins("sd15")
    pair.check()
    kept = {id(pipe): pipe.unet.state_dict() for pipe in (pair.eager, pair.fast)}

    def negate(pipe):
        kept[id(pipe)]["conv_in.weight"].neg_()

    pair.check_changes(negate, undo=negate)


def test_a_write_in_the_middle_of_the_loop(twins):
    def negate(pipe, step, timestep, tensors):
        scaled_layers(pipe)[0].weight.neg_()
        return tensors

    twins("sd15").check_changes(
        {"callback_on_step_end": negate, "num_inference_steps": 2}, num_inference_steps=2
    )


def test_a_replaced_submodule(twins):
    def activation(kind):
        return lambda pipe: setattr(pipe.unet, "conv_act", kind())

    def negated_copy(pipe):
        pipe.unet.conv_out = copy.deepcopy(pipe.unet.conv_out)
        pipe.unet.conv_out.weight.neg_()

    twins("sd15").check_changes(activation(nn.Tanh), negated_copy, negated_copy, undo=activation(nn.SiLU))


def test_to_another_dtype_or_device_and_back(twins):
    pair = twins("sd15")
    pair.check_same(lambda pipe: pipe.to("cpu").to(pair.device))
    pair.apply(lambda pipe: pipe.to(dtype=torch.float64))
    assert pair.check().dtype is torch.float64
    pair.apply(lambda pipe: pipe.to(dtype=torch.float32))
    assert pair.check().dtype is torch.float32


def test_the_fp32_vae_of_sdxl_compiles_once(twins):
    pair = twins("sdxl")
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)).to(pair.device)

    def decode_as_sdxl_does(pipe, model):
        with torch.no_grad():
            decoded = pipe.vae.half().float().decode(latents).sample
        pipe.vae.half()
        return decoded

    for _ in range(3):
        pair.check(run=decode_as_sdxl_does)
    # Only the first decode has a graph, which goes when the weights move.
    assert (pair.stats.compiles, pair.stats.captures) == (
        1,
        int(pair.is_fused and pair.device.type == "cuda"),
    )


def test_textual_inversion(twins):
    pair = twins("sd15")
    plain = pair.check(prompt="a <thing>")
    pair.apply(lambda pipe: pipe.load_textual_inversion({"<thing>": torch.randn(32)}))
    assert not torch.allclose(pair.check(prompt="a <thing>"), plain, atol=1e-2)
    pair.check(run=image)
