"""Offloading and casting do what they would without us, before or after `compile`, and the rest is fused."""

import gc
import weakref

import accelerate
import pytest
import torch

import compilefast
from compilefast.guard.walk import Walk
from compilefast.runtime import launches
from compilefast.runtime.buffers import Buffer
from tests.pipelines.transformers import assert_all_fast, deepened, distance, latents
from tests.pipelines.twins import TOLERANCE, image, tiny
from tests.runtime import pretend_graphs

gpu = pytest.mark.gpu


def denoiser(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def by_groups(**options):
    def apply(pipe, device, folder):
        to_disk = {"offload_to_disk_path": str(folder)} if options.get("offload_to_disk_path") else {}
        denoiser(pipe).to("cpu").enable_group_offload(torch.device(device), **options | to_disk)

    return apply


def sequentially(pipe, device, folder):
    if device != "cpu":
        pipe.enable_sequential_cpu_offload(device=device)
    elif hasattr(pipe, "unet"):
        accelerate.cpu_offload(pipe.unet, torch.device(device))
    else:
        pytest.skip("the pipeline cannot find its device if it offloads from the CPU to the CPU")


def by_device_map(pipe, device, folder):
    """Some of it stays where it is, and the rest is read from the disk at each call."""
    model = denoiser(pipe)
    placed = {name: "disk" if "blocks" in name else device for name, _ in model.named_children()}
    accelerate.dispatch_model(model, placed, main_device=device, offload_dir=str(folder))


BLOCKS = {"offload_type": "block_level", "num_blocks_per_group": 1}
LEAVES = {"offload_type": "leaf_level"}
WAYS = {
    "model": lambda pipe, device, _: pipe.enable_model_cpu_offload(device=device),
    "sequential": sequentially,
    "blocks": by_groups(**BLOCKS),
    "leaves": by_groups(**LEAVES),
    "disk": by_groups(**BLOCKS, offload_to_disk_path=True),
    "device_map": by_device_map,
    "casting": lambda pipe, *_: denoiser(pipe).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "blocks on streams": by_groups(**BLOCKS, use_stream=True),
    "leaves on streams": by_groups(**LEAVES, use_stream=True),
}


def build(model, device):
    return deepened(model, device) if model == "flux" else tiny(model, device)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("model", "compiled_first"), [pytest.param("sd15", True, marks=pytest.mark.exhaustive), ("flux", False)]
)
def test_the_image_is_eagers_and_nothing_is_recorded_again(way, model, compiled_first, device, tmp_path):
    if "streams" in way and device == "cpu":
        pytest.skip("streams need a GPU")
    eager, fast = build(model, device), build(model, device)
    if compiled_first:
        latents(compilefast.compile(fast), model, 2)
    for name, pipe in (("eager", eager), ("fast", fast)):
        WAYS[way](pipe, device, tmp_path / name)
    compilefast.compile(fast)
    assert distance(latents(fast, model, 3), latents(eager, model, 3)) < TOLERANCE
    before = compilefast.stats(denoiser(fast))
    assert distance(latents(fast, model, 2, "a tram"), latents(eager, model, 2, "a tram")) < TOLERANCE
    assert_all_fast(denoiser(fast), since=before)
    assert compilefast.stats(denoiser(fast)).compiles == before.compiles
    at_rest = [[(w.device, w.dtype) for w in denoiser(pipe).parameters()] for pipe in (eager, fast)]
    assert at_rest[0] == at_rest[1]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["model", "sequential"])
def test_a_unet_that_is_offloaded_after_its_first_image(way, device, tmp_path):
    pipe = compilefast.compile(tiny("sd15", device))
    expected = latents(pipe, "sd15", 2)
    WAYS[way](pipe, device, tmp_path)
    assert distance(latents(pipe, "sd15", 2), expected) < TOLERANCE
    assert_all_fast(pipe.unet)


def our_buffers():
    gc.collect()
    return sum(type(each) is Buffer for each in gc.get_objects())


def test_derived_weights_and_graphs_go_when_the_weights_do(device_with_graphs):
    others = our_buffers()
    pipe = compilefast.compile(tiny("sd15", device_with_graphs))
    expected = image(pipe)
    before = compilefast.stats(pipe)
    assert our_buffers() > others
    for module in (pipe.unet, pipe.text_encoder, pipe.vae):
        for weight in module.parameters():
            weight.data = weight.data.clone()  # as a move to another device does
    assert our_buffers() == others
    assert torch.equal(image(pipe), expected) and compilefast.stats(pipe).compiles == before.compiles


def test_only_a_short_decode_has_a_graph_and_not_one_for_each_move_of_its_weights(monkeypatch):
    pretend_graphs.install(monkeypatch)
    decoder, latent = tiny("sd15").vae.decoder, torch.randn(1, 4, 4, 4)
    compilefast.compile(decoder.requires_grad_(False))
    for _ in range(3):
        decoder(latent)
        decoder.double().float()  # as SDXL's pipeline does at each image
    assert compilefast.stats(decoder).captures == 1
    decoder(latent), decoder(latent)
    assert compilefast.stats(decoder).captures == 2
    monkeypatch.setattr(launches, "_OPERATIONS_IN_A_LAUNCH", 1)
    decoder(latent[..., :2]), decoder(latent[..., :2])
    assert compilefast.stats(decoder).captures == 2


def test_a_large_buffer_is_not_kept_behind_either():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, affine=False)).eval()
    model.register_buffer("table", torch.ones(100))
    with torch.no_grad():
        compilefast.compile(model, strict=True)(torch.ones(1, 2))
    old = weakref.ref(model.table)
    model._apply(torch.clone)
    assert old() is None


@pytest.mark.slow
def test_blocks_that_move_at_each_call_are_walked_once(monkeypatch, tmp_path):
    def move(block, args):
        block._apply(torch.clone)

    pipe, walks, start = compilefast.compile(deepened("flux", "cpu")), [], Walk.__init__
    for block in pipe.transformer.transformer_blocks:
        block.register_forward_pre_hook(move)
    by_groups(**BLOCKS)(pipe, "cpu", tmp_path)
    latents(pipe, "flux", 2)
    monkeypatch.setattr(Walk, "__init__", lambda self, *args: walks.append(args[0]) or start(self, *args))
    latents(pipe, "flux", 3)
    assert set(walks) <= {pipe.transformer}


@gpu
@pytest.mark.parametrize("way", [way for way in WAYS if way != "device_map"])
def test_what_is_offloaded_really_leaves_the_card(way, tmp_path):
    def allocated():
        torch._C._cuda_clearCublasWorkspaces()
        return torch.cuda.memory_allocated()

    def left_after_an_image(accelerate):
        gc.collect()
        before, pipe = allocated(), deepened("flux", "cuda")
        WAYS[way](pipe, "cuda", tmp_path)
        latents(accelerate(pipe), "flux")
        return allocated() - before

    eagers = left_after_an_image(lambda pipe: pipe)
    assert left_after_an_image(compilefast.compile) <= eagers + 2**16  # a few constants


def test_the_inductor_engine_leaves_an_offloaded_model_alone():
    pipe = compilefast.compile(tiny("sd15"), engine="inductor")
    pipe.enable_model_cpu_offload(device="cpu")
    assert distance(latents(pipe, "sd15", 2), latents(tiny("sd15"), "sd15", 2)) < TOLERANCE
    (reason,) = compilefast.stats(pipe.unet).fallbacks
    assert "CPU offload" in reason
