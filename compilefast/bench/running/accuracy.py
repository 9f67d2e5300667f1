"""The accuracy gate."""

from pathlib import Path

import numpy as np
import PIL.Image

from compilefast.bench.results import Errors
from compilefast.bench.variants import FP8_LIMIT

ALLOWED_RATIO = 2.0
# In an fp32 run eager is the reference, and its own error zero. This leaves room for another order of
# summation, and is below the rounding of any half-precision output.
ALWAYS_ALLOWED = 1e-4
MAX_PSNR_DB = 100.0

Outputs = dict[str, np.ndarray]


def errors_of(outputs: Outputs, eager: Outputs, fp32: Outputs) -> dict[str, Errors]:
    """An output that the variant never made counts as not finite."""
    return {
        name: Errors(
            against_fp32=_relative_error(outputs.get(name), truth),
            eager_against_fp32=_relative_error(eager[name], truth),
            against_eager=_relative_error(outputs.get(name), eager[name]),
        )
        for name, truth in fp32.items()
    }


def why_inaccurate(accuracy: dict[str, Errors], is_fp8: bool = False) -> str | None:
    for name, errors in accuracy.items():
        if errors.against_fp32 is None:
            return f"the {name} output is missing or not finite"
        if is_fp8 and name.endswith("unet"):
            if errors.against_fp32 > FP8_LIMIT:
                return f"the {name} error against fp32 is {errors.against_fp32:.2f}, over FP8's {FP8_LIMIT}"
            continue
        own = errors.eager_against_fp32
        if own is None:
            return f"eager's own {name} output is not finite, so there is nothing to judge by"
        if errors.against_fp32 > max(ALLOWED_RATIO * own, ALWAYS_ALLOWED):
            return f"the {name} error against fp32 is {errors.against_fp32:.1e}, over twice eager's {own:.1e}"
    return None


def psnr_db(images: np.ndarray, eager: np.ndarray) -> float | None:
    """For pixels from 0 to 1. Equal images get `MAX_PSNR_DB`, since JSON has no infinity."""
    squared_error = np.mean(np.square(images - eager, dtype=np.float64))
    if not np.isfinite(squared_error):
        return None
    return min(MAX_PSNR_DB, float(-10 * np.log10(max(squared_error, 1e-30))))


def save_beside_eager(images: np.ndarray, eager: np.ndarray, path: Path) -> None:
    """Eager's images in the top row, the variant's below."""
    sheet = np.vstack([np.hstack(list(eager)), np.hstack(list(images))])
    PIL.Image.fromarray((np.nan_to_num(sheet) * 255).round().astype(np.uint8)).save(path)


def _relative_error(values: np.ndarray | None, truth: np.ndarray) -> float | None:
    if values is None or values.shape != truth.shape:
        return None
    if not (np.isfinite(values).all() and np.isfinite(truth).all()):
        return None
    exact = truth.astype(np.float64)
    # Not np.linalg.norm: BLAS threads go on spinning, while the next worker is being timed.
    return float(np.sqrt(np.square(values - exact).sum() / max(np.square(exact).sum(), 1e-300)))
