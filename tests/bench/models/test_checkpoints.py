"""A user's own checkpoint runs, or is refused with the cause before any worker starts."""

import copy
import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from compilefast.bench import models, results
from compilefast.bench.models import checkpoints
from compilefast.bench.models.components import build_component, build_tokenizer
from compilefast.bench.variants import VARIANTS
from compilefast.bench.worker import recipes
from compilefast.bench.worker.probe import Probe
from compilefast.bench.worker.session import Session

pytestmark = pytest.mark.slow  # saving the folders takes seconds

QUICK = "--device cpu --variants eager --rounds 2 --steps 2 --caches shared -o run.json".split()  # noqa: SIM905


def tiny_flux():
    torch.manual_seed(0)
    t5 = transformers.T5Config(vocab_size=256, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    sizes = {"attention_head_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    layers = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16, axes_dims_rope=(4, 4, 8), **sizes | layers
        ),
        vae=build_component("vae", tiny=True, shift_factor=0.1),
        text_encoder=build_component("clip-l", tiny=True),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer=build_tokenizer(),
        tokenizer_2=build_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    xl, controlled = (models.build(name, tiny=True) for name in ("sdxl-refiner", "controlnet"))
    sd15 = models.build("sd15", tiny=True)
    parts = {"sd15": sd15, "sdxl": xl.base, "refiner": xl.refiner, "net": controlled.controlnet}
    for name, part in (parts | {"flux": tiny_flux()}).items():
        part.save_pretrained(root / name)
    sd15.save_pretrained(root / "fp16", variant="fp16", max_shard_size="1MB")
    sizes = {"sample_size": 32, "block_out_channels": (16, 16), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    diffusers.UNet2DModel(**sizes, **blocks).save_pretrained(root / "unconditional")
    return root


def image_of(model, name):
    return model(**models.call_kwargs(name, tiny=True), output_type="np").images


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("sd15", "fp16", ""), ("controlnet", "sd15", "net"), ("sdxl-refiner", "sdxl", "refiner")],
)
def test_folders_give_the_saved_model(saved, name, first, second):
    loaded = models.build(name, checkpoint=str(saved / first), second_checkpoint=str(saved / second))
    np.testing.assert_allclose(
        image_of(loaded, name), image_of(models.build(name, tiny=True), name), atol=1e-4
    )


def test_a_checkpoint_is_loaded_in_the_dtype_asked_for(saved):
    pipe = models.build("sd15", dtype=torch.bfloat16, checkpoint=str(saved / "sd15"))
    assert {pipe.unet.dtype, pipe.vae.dtype, pipe.text_encoder.dtype} == {torch.bfloat16}
    assert (
        models.build("cifar10", "cpu", torch.half, checkpoint=str(saved / "unconditional")).unet.dtype
        == torch.half
    )


@pytest.mark.parametrize(
    ("folder", "model", "denoiser"),
    [("flux", "own", "transformer"), ("fp16", "sd15", "unet"), ("unconditional", "cifar10", "unet")],
)
def test_a_folder_chooses_its_model_and_runs(saved, bench, local_workers, folder, model, denoiser):
    assert bench(*QUICK, "--checkpoint", saved / folder, "--size", 64)[0] == 0
    (row,) = results.read("run.json").rows
    assert (row.workload.model, row.workload.checkpoint, row.status) == (model, folder, "ok")
    assert denoiser in row.accuracy and (row.denoiser_calls, row.psnr_db) == (2, 100)
    assert Path(f"run-1-{model}-eager.png").exists()


def test_a_folders_reference_keeps_its_blocks_narrow_and_is_that_of_the_whole_in_fp32(saved):
    workload = results.Workload("own", 64, 64, 2, dtype="bf16", checkpoint=str(saved / "flux"))
    assert checkpoints.has_transformer(workload)
    session = Session(workload, VARIANTS["eager"], "cpu", ["a fox"])
    session.build()
    whole = copy.deepcopy(session.model).to(torch.float32)
    found = session.reference()["fp32"]
    np.testing.assert_equal(found, Probe(torch.bfloat16).run(whole, session._kwargs(0)))
    for block in (
        session.model.transformer.transformer_blocks[0],
        session.model.text_encoder_2.encoder.block[0],
    ):
        assert next(block.parameters()).dtype == torch.bfloat16


def test_another_familys_folder_is_gated_too(saved, bench, local_workers):
    wrong = "tests.bench.own_variants:darker_images"
    assert bench(*QUICK, "--checkpoint", saved / "flux", "--size", 64, "--variants", wrong)[0] == 1
    assert [row.status for row in results.read("run.json").rows] == ["ok", "inaccurate"]


def test_another_family_may_compile_for_each_prompt(saved, bench, local_workers):
    variant = "tests.bench.own_variants:compiles_at_every_prompt"
    assert bench(*QUICK, "--checkpoint", saved / "flux", "--size", 64, "--variants", variant)[0] == 0


def test_stock_compiles_a_transformer(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: function)
    recipes.with_torch_compile(pipe := tiny_flux(), "default")
    assert pipe.transformer.transformer_blocks[0]._compiled_call_impl is not None

    pipe = tiny_flux()
    pipe.transformer._repeated_blocks = pipe.transformer._no_split_modules = []
    recipes.with_torch_compile(pipe, "default")
    assert "forward" in vars(pipe.transformer)


def test_memory_is_planned_for_a_folders_own_parameters(saved):
    workload = results.Workload("own", 64, 64, 2, checkpoint=str(saved / "flux"))
    modules = [part for part in tiny_flux().components.values() if isinstance(part, torch.nn.Module)]
    count = sum(weight.numel() for module in modules for weight in module.parameters())
    assert checkpoints.parameters(workload) == pytest.approx(count, rel=0.02)


def rename_class(folder, name):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": name}))


def first(folder, pattern):
    return sorted(folder.glob(pattern))[0]


@pytest.mark.parametrize(
    ("folder", "flags", "damage", "message"),
    [
        (
            "sdxl",
            "--models sd15",
            None,
            "(StableDiffusionXLPipeline) is no checkpoint of sd15; give --models sdxl",
        ),
        ("sd15", "--models sdxl", None, "give --models sd15"),
        ("flux", "--models sdxl", None, "(FluxPipeline) is no checkpoint of sdxl; give --models own"),
        ("refiner", "", None, "give it as --second-checkpoint"),
        ("net", "", None, "it has no model_index.json"),
        ("sd15", "--models controlnet", None, "width 32, and the ControlNet of width 768"),
        ("sd15", "--models controlnet --second-checkpoint mine", None, "no ControlNetModel"),
        ("flux", "--scheduler ddim", None, "no scheduler but"),
        ("flux", "", lambda root: rename_class(root, "FluxImg2ImgPipeline"), "takes strength"),
        ("flux", "", lambda root: rename_class(root, "LattePipeline"), "takes video_length"),
        ("flux", "", lambda root: rename_class(root, "KandinskyV22CombinedPipeline"), "takes prior_guidance"),
        ("flux", "", lambda root: rename_class(root, "FuturePipeline"), "FuturePipeline, which diffusers"),
        ("sd15", "", lambda root: shutil.rmtree(root / "tokenizer"), "no folder tokenizer"),
        ("sd15", "", lambda root: first(root, "vae/*.safetensors").unlink(), "vae has no weights"),
        (
            "sd15",
            "",
            lambda root: first(root, "unet/*.safetensors").write_text("version https"),
            "LFS pointer",
        ),
        ("fp16", "", lambda root: first(root, "unet/*.safetensors").unlink(), "unet lacks diffusion_pytorch"),
        ("sd15", "", lambda root: (root / "model_index.json").write_text("{"), "is no JSON object"),
    ],
)
def test_what_would_not_load_is_refused(saved, bench, local_workers, folder, flags, damage, message):
    shutil.copytree(saved / folder, "mine")
    if damage:
        damage(Path("mine"))
    code, _, errors = bench(*QUICK, "--checkpoint", "mine", *flags.split())
    assert (code, errors.count("\n"), local_workers.asked) == (2, 1, [])
    assert message in errors


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("conditioner.embedders.1.model.ln_final.bias", "give --models sdxl"),
        ("lora_A", "no whole SD or SDXL"),
    ],
)
def test_a_single_file_of_another_family_is_refused(bench, local_workers, key, message):
    safetensors.numpy.save_file({key: np.ones(1)}, "mine.safetensors")
    code, _, errors = bench(*QUICK, "--models", "sd15", "--checkpoint", "mine.safetensors")
    assert code == 2 and message in errors


def test_other_weights_under_the_same_name_are_not_resumed(saved, bench, machine):
    shutil.copytree(saved / "sd15", "mine")
    words = [*QUICK, "--checkpoint", "mine", "--resume"]
    assert bench(*words, "--stop-after", 1)[0] == 3
    weights = first(Path("mine"), "unet/*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "weights with the checksum" in bench(*words)[2]
