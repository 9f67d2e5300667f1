import pytest
import safetensors.torch

from compilefast.bench.models.components import build_component
from compilefast.bench.project import decoder, publish
from tests.bench.made_up import row, saved


def save_vae(folder, keeps):
    vae = build_component("vae", tiny=True)
    vae.save_config(folder)
    weights = {key: value for key, value in vae.state_dict().items() if key.startswith(keeps)}
    safetensors.torch.save_file(weights, folder / "diffusion_pytorch_model.safetensors")
    return folder


@pytest.mark.slow
def test_a_decoders_psnr_is_measured_and_published(bench, tmp_path):
    folder, file = save_vae(tmp_path / "mine", ("decoder", "post_quant")), tmp_path / publish.DECODER_FILE
    assert bench("decoder", folder, "--size", 64, "--weights-note", "a | b", "-o", file)[0] == 0
    decibels = decoder.read(file).psnr_db
    assert all(55 < each < 90 for each in decibels["eager"] + decibels["fused"])
    assert decibels["eager"] != decibels["fused"]

    saved(tmp_path / "results" / "h100.json", row("fused", 250))
    (tmp_path / "README.md").write_text("".join(publish.markers("headline")))
    page = publish.pages(tmp_path)[tmp_path / "docs" / "results.md"]
    assert f"| fused | {decibels['fused'][0]:.1f} |" in page and r"mine, a \| b, at 64x64" in page


def test_a_decoder_that_would_be_partly_random_is_refused(bench, tmp_path):
    code, _, errors = bench("decoder", save_vae(tmp_path, ("decoder",)), "-o", tmp_path / "out.json")
    assert code == 2 and "has no weights for post_quant_conv" in errors
