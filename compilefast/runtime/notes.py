"""What `explain` has to say of a program that runs, but not as fast as it might."""

from collections.abc import Iterator

from compilefast.ops.dispatch import kernels_off
from compilefast.ops.fp8.fp8_linear import why_slow
from compilefast.runtime.capture import why_no_graphs
from compilefast.runtime.program import Program


def notes_on(program: Program, wants_graphs: bool) -> Iterator[tuple[str, str | None, bool]]:
    """Each topic, with its text if there is anything to say, and whether that deserves a warning."""
    budget = program.budget
    spent = f"{budget.spent / 2**30:.2f} GiB of derived weights, of at most {budget.limit / 2**30:.2f}"
    left_out = f", so {budget.unquantized} layers stay in 16 bits" if budget.unquantized else ""
    yield "budget", f"on a smaller budget: {spent}{left_out}" if budget.refused else None, False
    if program.device:
        reason = why_no_graphs() if wants_graphs else None
        yield "graphs", reason and f"no CUDA graphs: {reason}", False
        for kernel, reason in kernels_off(program.device).items():
            yield kernel, f"kernel off ({kernel}): {reason}", False
        # A transformer's products may all be PyTorch's own, which need none of our kernels.
        uses_own_fp8 = {"fp8_linear", "fp8_conv"} & {*program.rewrites, *program.stages.step_ops}
        if uses_own_fp8 and (reason := why_slow(program.device)):
            yield "fp8", f"precision='fp8' is slower than 16 bits here: {reason}", True
