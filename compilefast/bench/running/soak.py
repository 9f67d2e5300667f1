"""Judges the soak: every request has to pass the accuracy gate, and a stale LoRA has to fail it."""

from typing import Any

from compilefast.bench import traffic
from compilefast.bench.results import Checked, Serving, Workload
from compilefast.bench.running import accuracy


def checks_of(
    workload: Workload, soak: dict[str, Any], eager: dict[str, Any], fp32: dict[str, Any]
) -> list[Checked]:
    """From the answers of the variant's worker, and of its twin in both precisions."""
    checks = []
    for index, request in enumerate(traffic.soak(workload, len(soak["outputs"]))):
        twins = eager["outputs"][index], fp32["outputs"][index]
        errors = accuracy.errors_of(soak["outputs"][index], *twins)
        stale = accuracy.errors_of(eager["stale"][index], *twins) if index in eager["stale"] else {}
        fault = accuracy.why_inaccurate(errors)
        if not fault and stale and not accuracy.why_inaccurate(stale):
            fault = "the LoRA before this one would have passed too, so there is nothing to judge by"
        checks.append(Checked(request, soak["reserved_bytes"][index], errors, stale, fault or ""))
    return checks


def why_wrong(serving: Serving) -> str | None:
    faults = [(number, check.fault) for number, check in enumerate(serving.soak, 1) if check.fault]
    if faults:
        number, fault = faults[0]
        share = f"{len(faults)} of {len(serving.soak)}"
        return f"{share} soak requests differ from eager; in request {number}, {fault}"
    for timed in (*serving.stream, *serving.changes):
        if not timed.finite:
            return f"the image of the request {timed.request.describe()} is not finite"
    return None
