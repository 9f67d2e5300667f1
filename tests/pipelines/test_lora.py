import pytest
import torch
from torch import nn

from tests.pipelines.twins import VISIBLE, distance, tiny

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")


def adapter(model, seed, targets=ATTENTION, component="unet", dora=False, rank=4):
    """A LoRA file's content, with nonzero B matrices."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, layer in getattr(tiny(model), component).named_modules():
        if name.endswith(targets) and isinstance(layer, nn.Linear | nn.Conv2d):
            outputs, *inputs = layer.weight.shape
            down = torch.randn(rank, *inputs, generator=generator)
            up = torch.randn(outputs, rank, *[1] * (len(inputs) - 1), generator=generator)
            weights[f"{component}.{name}.lora_A.weight"] = down / down[0].numel() ** 0.5
            weights[f"{component}.{name}.lora_B.weight"] = up * 0.2
            if dora:
                weights[f"{component}.{name}.lora_magnitude_vector"] = (
                    torch.rand(outputs, generator=generator) + 0.5
                )
    return weights


def load(weights, name="a", **options):
    return lambda pipe: pipe.load_lora_weights(dict(weights), adapter_name=name, **options)


def unload(pipe):
    pipe.unload_lora_weights()


@pytest.mark.parametrize("model", ["sd15", "sdxl"])
@pytest.mark.slow
def test_load_combine_switch_and_unload(twins, model):
    twins(model).check_changes(
        load(adapter(model, 1), "a"),
        load(adapter(model, 2), "b"),
        lambda pipe: pipe.set_adapters(["a", "b"], [0.8, 0.3]),
        lambda pipe: pipe.set_adapters(["a"], [0.8]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        undo=unload,
    )


@pytest.mark.slow
def test_an_unfused_lora_adds_nothing_to_the_step_and_leaves_the_weights_alone(twins):
    pair = twins("sd15")
    if not pair.is_fused:
        pytest.skip("only the fused engine merges")
    pair.check()
    counters = pair.fast.unet._compilefast.counters
    plain_ops, weight = counters.step_ops, pair.fast.unet.conv_in.weight
    before = weight.clone()
    pair.apply(
        load(adapter("sd15", 1, (*ATTENTION, "proj", "net.2", "conv_in", "conv1", "conv2", "proj_in")))
    )
    pair.check()
    assert counters.step_ops == plain_ops
    assert pair.stats.rewrites["merge_lora"] > 50
    assert torch.equal(weight, before)


def test_loaded_before_compile(twins):
    def with_lora(pipe):
        load(adapter("sd15", 1))(pipe)
        return pipe

    pair = twins("sd15", convert=with_lora)
    with_adapter = pair.check()
    pair.apply(unload)
    assert distance(pair.check(), with_adapter) > VISIBLE


@pytest.mark.slow
def test_scale_of_one_call(twins):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1) | adapter("sd15", 2, ("q_proj", "v_proj"), "text_encoder")))
    pair.apply(lambda pipe: pipe.set_adapters(["a"], [0.8]))
    # After a scale of 0, diffusers itself resets the adapter's weight to 1.
    scales = [{"cross_attention_kwargs": {"scale": scale}} for scale in (0.7, 0.3, 0.0)]
    pair.check_changes(*scales[:2])
    first = pair.check(**scales[0])
    pair.check(falls_back="a first call changed the module", **scales[2])
    assert distance(pair.check(**scales[0]), first) > VISIBLE
    pair.apply(lambda pipe: pipe.set_adapters(["a"], [0.8]))
    before = pair.stats.compiles
    pair.check(**scales[0])
    assert pair.stats.compiles == before or not pair.is_fused


def test_scale_changed_in_the_middle_of_the_loop(twins):
    def fade(pipe, step, timestep, tensors):
        pipe.set_adapters(["a"], [0.2 if step == 0 else 1.0])
        return tensors

    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1)))
    pair.check_changes({"callback_on_step_end": fade})


@pytest.mark.slow
def test_hotswap(twins):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1)))
    pair.check_changes(load(adapter("sd15", 2), hotswap=True), undo=load(adapter("sd15", 1), hotswap=True))


@pytest.mark.slow
def test_fuse_and_unfuse(twins):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1)))
    pair.check_changes(
        lambda pipe: pipe.fuse_lora(lora_scale=0.5),
        undo=lambda pipe: (pipe.unfuse_lora(), pipe.set_adapters("a")),
    )


@pytest.mark.slow
def test_fused_and_unloaded_leaves_only_new_values(twins):
    def bake(sign):
        weights = {
            name: sign * value if "lora_B" in name else value for name, value in adapter("sd15", 1).items()
        }
        return lambda pipe: (load(weights)(pipe), pipe.fuse_lora(), unload(pipe))

    twins("sd15").check_changes(bake(1), undo=bake(-1))


@pytest.mark.parametrize(
    "kind",
    [
        {"targets": ("conv1", "conv_shortcut", "upsamplers.0.conv", "downsamplers.0.conv")},
        {"targets": ("q_proj", "v_proj", "fc1"), "component": "text_encoder"},
        {"dora": True},
    ],
    ids=["convolutions", "text encoder", "DoRA"],
)
@pytest.mark.slow
def test_kinds(twins, kind):
    twins("sd15").check_changes(load(adapter("sd15", 1, **kind)), undo=unload)
