"""The accuracy gate: single calls, the finished image, and every request of an endurance test."""

import math
from typing import Any

import numpy as np

from compilefast.bench import tolerances, traffic
from compilefast.bench.models.catalog import DENOISERS
from compilefast.bench.results import Checked, Errors, Row, Serving, Workload

Outputs = dict[str, np.ndarray]


def why_failed(row: Row) -> str | None:
    """The verdict on a row whose rounds are done."""
    if row.lossy:
        return None
    advice = "; if that is meant, declare the variant with --lossy"
    if row.denoiser_calls != row.eager_denoiser_calls:
        calls = f"{row.denoiser_calls} denoiser calls, and eager's {row.eager_denoiser_calls}"
        return f"its image took {calls}{advice}"
    if cause := why_inaccurate(row.accuracy, row.is_fp8, row.workload.dtype == "bf16"):
        return cause
    least = tolerances.least_psnr_db(row)
    if least is not None and (row.psnr_db or 0) < least:
        distance = f"{row.psnr_db:.1f} dB from eager's, under the {least:.1f} needed"
        return f"its finished image is {distance}{advice}"
    return why_wrong(row.serving) if row.serving else None


def why_inaccurate(accuracy: dict[str, Errors], is_fp8: bool = False, is_bf16: bool = False) -> str | None:
    for name, errors in accuracy.items():
        error, own = errors.against_fp32, errors.eager_against_fp32
        if error is None:
            return f"the {name} output is missing or not finite"
        if is_fp8 and name.endswith(DENOISERS):
            limit = min(tolerances.FP8_LIMIT, tolerances.FP8_RATIO_IN_BF16 * own if is_bf16 and own else 1)
            if error > limit:
                return f"the {name} error against fp32 is {error:.2f}, over FP8's {limit:.2g}"
        elif own is None:
            return f"eager's own {name} output is not finite, so there is nothing to judge by"
        elif error > max(tolerances.ALLOWED_RATIO * own, tolerances.ALWAYS_ALLOWED):
            return f"the {name} error against fp32 is {error:.1e}, over twice eager's {own:.1e}"
    return None


def why_wrong(serving: Serving) -> str | None:
    faults = [(number, check.fault) for number, check in enumerate(serving.soak, 1) if check.fault]
    if faults:
        number, fault = faults[0]
        share = f"{len(faults)} of {len(serving.soak)}"
        return f"{share} requests of the endurance test differ from eager; in request {number}, {fault}"
    for timed in (*serving.stream, *serving.changes):
        if not timed.finite:
            return f"the image of the request {timed.request.describe()} is not finite"
    return None


def endurance_checks(
    workload: Workload, own: dict[str, Any], eager: dict[str, Any], fp32: dict[str, Any]
) -> list[Checked]:
    """Every request has to pass the gate, and eager's with the LoRA before it has to fail."""
    checks = []
    for index, request in enumerate(traffic.endurance(workload, len(own["outputs"]))):
        references = eager["outputs"][index], fp32["outputs"][index]
        errors = errors_of(own["outputs"][index], *references)
        stale = errors_of(eager["stale"][index], *references) if index in eager["stale"] else {}
        fault = why_inaccurate(errors)
        if not fault and stale and not why_inaccurate(stale):
            fault = "the LoRA or scale before this one would have passed too, so there is nothing to judge by"
        checks.append(Checked(request, own["reserved_bytes"][index], errors, stale, fault or ""))
    return checks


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


def psnr_db(images: np.ndarray, eager: np.ndarray) -> float:
    """For pixels from 0 to 1. It is 0 for images that have another size or are not finite."""
    if not _are_comparable(images, eager):
        return 0.0
    squared_error = np.mean(np.square(images - eager, dtype=np.float64))
    return min(tolerances.MAX_PSNR_DB, -10 * math.log10(max(squared_error, 1e-30)))


def has_blank(images: np.ndarray) -> bool:
    return bool((np.ptp(images, axis=(1, 2)) == 0).all(axis=-1).any())


def _relative_error(values: np.ndarray | None, truth: np.ndarray) -> float | None:
    if values is None or not _are_comparable(values, truth):
        return None
    exact = truth.astype(np.float64)
    # Not np.linalg.norm: BLAS threads go on spinning, while the next worker is being timed.
    return float(np.sqrt(np.square(values - exact).sum() / max(np.square(exact).sum(), 1e-100)))


def _are_comparable(values: np.ndarray, truth: np.ndarray) -> bool:
    return values.shape == truth.shape and bool(np.isfinite(values).all() and np.isfinite(truth).all())
