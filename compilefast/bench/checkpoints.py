"""Trained weights, from a Hub id, a folder or a single .safetensors file."""

import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch

from compilefast.bench.catalog import CIFAR10_CHECKPOINT


def load(kind: Any, checkpoint: str, dtype: torch.dtype, **components: Any) -> Any:
    """Load a diffusers pipeline or model class, taking `components` as given."""
    loader = kind.from_single_file if Path(checkpoint).is_file() else kind.from_pretrained
    return loader(checkpoint, dtype=dtype, **components)


def load_unconditional_unet(checkpoint: str, dtype: torch.dtype) -> Any:
    path = Path(checkpoint)
    if not path.is_file():
        folder = path / "unet" if (path / "unet").is_dir() else checkpoint
        return diffusers.UNet2DModel.from_pretrained(folder, dtype=dtype)
    # diffusers has no single-file loader for this class, and only `from_pretrained` renames old keys.
    with tempfile.TemporaryDirectory() as staged:
        config = diffusers.UNet2DModel.load_config(CIFAR10_CHECKPOINT)
        diffusers.UNet2DModel.from_config(config).save_config(staged)
        Path(staged, diffusers.utils.SAFETENSORS_WEIGHTS_NAME).symlink_to(path.resolve())
        return diffusers.UNet2DModel.from_pretrained(staged, dtype=dtype)
