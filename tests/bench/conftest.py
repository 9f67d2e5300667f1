import os
import tempfile

import huggingface_hub
import pytest

from compilefast.bench.cli import main
from compilefast.bench.models.catalog import CIFAR10_CHECKPOINT
from tests.bench import local, scripted


@pytest.fixture(autouse=True)
def scratch_folders(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)  # made-up tables would end up in the real one


@pytest.fixture(scope="session")
def cifar10_checkpoint():
    """A folder with the trained model. A machine that cannot reach the Hub may name one."""
    if named := os.environ.get("COMPILEFAST_CIFAR10"):
        return named
    names = "config.json", "scheduler_config.json", "diffusion_pytorch_model.safetensors"
    try:
        files = [huggingface_hub.hf_hub_download(CIFAR10_CHECKPOINT, name) for name in names]
    except OSError:
        pytest.skip(f"{CIFAR10_CHECKPOINT} cannot be downloaded")
    return os.path.dirname(files[0])


@pytest.fixture
def bench(capsys):
    """Run a command, and give its exit code, output and error output."""

    def call(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A made-up H100, whose workers only let time pass."""
    monkeypatch.chdir(tmp_path)
    return scripted.Machine().install(monkeypatch)


@pytest.fixture
def local_workers(monkeypatch, tmp_path):
    """Real sessions on tiny models, within this process."""
    monkeypatch.chdir(tmp_path)
    return local.Workers().install(monkeypatch)
