import os

import pytest

from compilefast.bench.cli import main


@pytest.fixture(autouse=True)
def no_step_summary(monkeypatch):
    """On GitHub, made-up tables would end up in the real job's summary."""
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def cifar10_checkpoint():
    """A machine that cannot reach the Hub names a folder instead."""
    return os.environ.get("COMPILEFAST_CIFAR10")


@pytest.fixture
def bench(capsys):
    """Run a command, and give its exit code, output and error output."""

    def call(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return call
