"""What the run is measured on."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import torch

import compilefast
from compilefast.bench.errors import BadInput
from compilefast.bench.results import Environment

COMMIT_VARIABLE = "COMPILEFAST_COMMIT"
SPARE_GPU_BYTES = 1.5 * 2**30
_PACKAGES = ("torch", "triton", "diffusers", "transformers", "xformers", "numpy")


def describe(device: str | None) -> Environment:
    if device == "cuda" and not torch.cuda.is_available():
        raise BadInput("there is no CUDA device; valid choices for --device here: cpu")
    on_gpu = device != "cpu" and torch.cuda.is_available()
    versions = {"python": platform.python_version(), "compilefast": compilefast.__version__}
    for package in _PACKAGES:
        if (installed := _distribution(package)) is not None:
            versions[package] = installed.version
    if on_gpu:
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return Environment(
        device="cuda" if on_gpu else "cpu",
        gpu=torch.cuda.get_device_name() if on_gpu else None,
        driver=_query_gpu("driver_version") if on_gpu else None,
        cpu=_cpu_name(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        commit=_commit(),
        versions=versions,
        gpus=torch.cuda.device_count() if on_gpu else 1,
    )


def free_memory(device: str) -> float:
    """The bytes that workers may take. Asking CUDA for its free memory would cost this process a context."""
    if device != "cuda":
        return 0.8 * psutil.virtual_memory().available
    free_mib = _query_gpu("memory.free") or ""
    free = int(free_mib) * 2**20 if free_mib.isdigit() else torch.cuda.get_device_properties().total_memory
    return free - SPARE_GPU_BYTES


def _query_gpu(field: str) -> str | None:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    answers = (_output(*query) or "").splitlines()
    if len(answers) > 1:  # it numbers the GPUs in its own way
        return _output(*query, f"--id=GPU-{torch.cuda.get_device_properties().uuid}")
    return answers[0] if answers else None


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = (
        re.search(r"^model name\s*: (.+)$", info.read_text("utf-8"), re.MULTILINE) if info.exists() else None
    )
    return match[1] if match else platform.processor() or platform.machine()


def _commit() -> str | None:
    """compilefast's commit: from the variable, its checkout, or the git URL it was installed from."""
    if commit := os.environ.get(COMMIT_VARIABLE):
        return commit
    root = Path(__file__).parents[3]
    if (root / ".git").exists():
        return _output(
            "git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"
        )
    installed = _distribution("compilefast")
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


def _distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _output(*command: str) -> str | None:
    """None, which tables show as unknown, where the program is missing or has no answer."""
    if shutil.which(command[0]) is None:
        return None
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    return finished.stdout.strip() if finished.returncode == 0 else None
