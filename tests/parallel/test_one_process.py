"""What needs no other rank: the options, and one rank's share by itself."""

import pytest
import torch

import compilefast
from compilefast import Parallel
from compilefast.bench.models import build
from compilefast.graph.record import record
from compilefast.ops import fp8
from compilefast.options import Options
from compilefast.parallel.mesh import rehearsal
from compilefast.parallel.split import Split
from compilefast.runtime.program import build_program
from tests.parallel.models import Attention, Convolutions, drawn


@pytest.mark.parametrize(
    "degrees",
    [
        {"guidance": 3},
        {"sequence": 0},
        {"patches": 2.0},
        {"stale_after": 2},
        {"patches": 2, "stale_after": 0},
    ],
)
def test_degrees_that_mean_nothing(degrees):
    with pytest.raises(ValueError, match=list(degrees)[-1]):
        Parallel(**degrees)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parallel": 2}, "must be 'auto' or"),
        ({"parallel": "auto", "engine": "inductor"}, "needs engine='fused'"),
        ({"parallel": "auto", "step_cache": 2}, "no step_cache"),
        ({"parallel": Parallel(sequence=2)}, "takes 2 ranks, not 1"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(ValueError, match=message):
        compilefast.compile(Attention(), **options)


@torch.no_grad()
def test_auto_is_the_ordinary_engine():
    inputs = drawn(0, (2, 11, 8), (2, 3, 8))
    auto, plain = (compilefast.compile(Attention(), parallel=p, trust=[Attention]) for p in ("auto", None))
    assert torch.equal(auto(*inputs), plain(*inputs))
    assert compilefast.stats(auto) == compilefast.stats(plain)
    assert compilefast.stats(auto).fast_calls == 1


@torch.no_grad()
def test_a_rehearsal_counts_the_exchanges():
    with rehearsal(rank=1, ranks=2) as mesh:
        model = compilefast.compile(Attention(heads=4), parallel="auto", trust=[Attention], strict=True)
        assert model(*drawn(0, (1, 12, 8), (1, 4, 8))).shape == (1, 12, 8)
    traffic, tokens, width = mesh.traffic["Attention"], 8, 8  # its own, and of the other rank's heads
    assert traffic.split == "sequence=2"
    assert [t.bytes_out // 8 for t in traffic.transfers] == [3 * tokens * width, tokens * width, 6 * 8]


@torch.no_grad()
def test_a_rehearsed_norm_has_its_own_patchs_moments():
    """A step on NaNs would draw less power than a real one."""
    with rehearsal(rank=0, ranks=2):
        model = compilefast.compile(Convolutions(), parallel="auto", trust=[Convolutions], strict=True)
        assert model(*drawn(0, (1, 4, 14, 5))).isfinite().all()


def flux():
    model = build("flux", device="meta", dtype=torch.bfloat16).transformer
    del model.transformer_blocks[2:], model.single_transformer_blocks[2:]
    sizes = (1, 4096, 64), (1, 512, 4096), (1, 768), (1,), (4096, 3), (512, 3), (1,)
    return model, model, sizes, [1, 2, 4, 5, 6]


def sdxl():
    model = build("sdxl", device="meta", dtype=torch.float16).unet

    def function(sample, timestep, prompt, pooled, ids):
        return model(sample, timestep, prompt, added_cond_kwargs={"text_embeds": pooled, "time_ids": ids})

    return model, function, ((2, 4, 256, 256), (), (2, 77, 2048), (2, 1280), (2, 6)), [2, 3, 4]


def step_ops(model, function, sizes, conditioning, parallel, precision):
    weights = [*model.parameters(), *model.buffers()]
    inputs = [torch.empty(size, dtype=model.dtype, device="meta") for size in sizes]
    split = parallel and Split(parallel, rank=1, ranks=parallel.ranks)
    with torch.no_grad():
        recording = record(lambda *tensors: function(*tensors)[0], weights, inputs)
        options = Options(precision=precision)
        program = build_program(recording, weights, inputs, conditioning, options, True, rewrite=split)
    return program.stages.step_ops, program.rewrites


@pytest.mark.slow
@pytest.mark.parametrize("precision", [pytest.param("native", marks=pytest.mark.exhaustive), "fp8"])
def test_a_share_of_flux_gets_every_pass_that_the_whole_does(precision, monkeypatch):
    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    case = flux()
    (_, whole), (ops, share) = (step_ops(*case, p, precision) for p in (None, Parallel(sequence=6)))
    assert share | {"simplify": 0} == whole | {"simplify": 0}
    assert {"norm_rope", "modulated_norm", *(["fp8_blocks"] if precision == "fp8" else [])} <= share.keys()
    assert ops["to_heads"] == ops["to_tokens"] == ops["norm_rope"] == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["native", "fp8"])
def test_a_patch_of_sdxl_keeps_its_fused_ops(precision, monkeypatch):
    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    case = sdxl()
    (whole_ops, whole), (ops, share) = (step_ops(*case, p, precision) for p in (None, Parallel(2, patches=4)))
    for name in ("hoist_conditioning", "geglu_gemm", "cross_attention", "layer_norm"):
        assert share[name] == whole[name]
    assert share["conv_gemm"] + share["winograd_conv"] == whole["conv_gemm"] + whole["winograd_conv"]
    assert (ops["normalize"], ops["conv"]) == (whole_ops["normalize"], whole_ops["conv"])
    assert ops["self_attention"] == ops["all_keys"] == 70
    assert ops["measure_groups"] == 46 and ops["add"] + ops["bias_residual"] < 20


@pytest.mark.exhaustive
def test_what_a_share_of_sdxl_runs_in_fp8(monkeypatch):
    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    case, splits = sdxl(), (None, Parallel(guidance=2), Parallel(2, patches=4))
    (_, whole), (_, half), (ops, patch) = (step_ops(*case, split, "fp8") for split in splits)
    assert half | {"simplify": 0} == whole | {"simplify": 0}
    # A patch keeps self-attention, its last layer and Winograd's products in 16 bits.
    assert patch["fp8_linear"] == whole["fp8_linear"] - ops["self_attention"] == 350
    assert patch["fp8_conv"] == ops["conv_gemm"] == 10
