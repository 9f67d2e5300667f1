"""What `explain` has to say of a program that runs, but not as fast as it might."""

from collections.abc import Iterator

from compilefast.ops.dispatch import kernels_off
from compilefast.ops.fp8.fp8_linear import why_slow
from compilefast.passes import FP8_PASSES
from compilefast.runtime.capture import why_no_graphs
from compilefast.runtime.program import Program


def notes_on(program: Program, wants_graphs: bool) -> Iterator[tuple[str, str | None, bool]]:
    """Each topic, with its text if there is anything to say, and whether that deserves a warning."""
    budget = program.budget
    is_short = f"on a smaller budget: {budget.spent / 2**30:.2f} GiB of derived weights, of at most "
    yield "budget", f"{is_short}{budget.limit / 2**30:.2f}" if budget.refused else None, False
    if program.device:
        reason = why_no_graphs() if wants_graphs else None
        yield "graphs", reason and f"no CUDA graphs: {reason}", False
        for kernel, reason in kernels_off(program.device).items():
            yield kernel, f"kernel off ({kernel}): {reason}", False
        if any(name in program.rewrites for name in FP8_PASSES) and (reason := why_slow(program.device)):
            yield "fp8", f"precision='fp8' is slower than 16 bits here: {reason}", True
