"""Run as a script under TRITON_INTERPRET=1, which must be set before Triton is imported.

Answers each line of input, a JSON list of runs, with each run's traceback, or null where it passed.
"""

import dataclasses
import json
import re
import sys
import traceback
from functools import partial

import torch

from compilefast.ops import trials
from compilefast.ops.attention import projected_attention, self_attention
from compilefast.ops.conv import plain_conv
from compilefast.ops.fp8 import E4M3, attention, fp8_linear
from compilefast.ops.linear import plain_geglu
from tests.ops.cases import RANDOM_CASES, Draw, check_kernel
from tests.ops.catalog import ODD_CASES


def runs():
    """Name -> function that raises if it fails. An offset of 8 keeps vectors aligned, and 1 forces a copy."""
    table = {
        "trial-attention": partial(run_trial, self_attention.trial, 40),
        "trial-attention-72": partial(run_trial, self_attention.trial, 72),
        "trial-attention-128": partial(run_trial, self_attention.trial, 128),
        "trial-projected-attention": partial(run_trial, projected_attention.trial),
        "trial-fp8-grouped": partial(run_trial, fp8_linear.trial, False, True),
        "trial-fp8-gated": partial(run_trial, fp8_linear.trial, True, False),
        "trial-fp8-to-e4m3": partial(run_trial, fp8_linear.e4m3_trial, dtype=E4M3),
        "trial-fp8-attention": partial(run_trial, attention.trial, dtype=E4M3),
        "trial-plain-fp8-grouped": partial(run_trial, fp8_linear.plain_trial, False, True),
        "trial-plain-fp8-gated": partial(run_trial, fp8_linear.plain_trial, True, False),
        "trial-plain-geglu": partial(run_trial, plain_geglu.trial),
        "trial-plain-conv": partial(run_trial, plain_conv.trial, torch.float16, 128),
        "trial-plain-fp8-conv": partial(run_trial, plain_conv.trial, E4M3, 64),
    }
    for index, (name, case) in enumerate((ODD_CASES | RANDOM_CASES).items()):
        table[f"{name}-fp16"] = partial(run_case, case, torch.float16, (8, 0, 8, 1)[index % 4])
        # The tensor cores would round fp32 operands, so these leave them to PyTorch.
        if name in ODD_CASES and not re.search(
            "attention|conv|fp8|moments|plain|linear_gated|wide", name.split("-")[0]
        ):
            table[f"{name}-fp32"] = partial(run_case, case, torch.float32, (0, 8)[index % 2])
    return table


def run_case(case, dtype, sliced):
    call = case(Draw("cpu", dtype, sliced))
    if call.op.__name__ == "linear_geglu" and dtype == torch.float16 and call.args[0].shape[-1] % 8 == 0:
        call = call._replace(kernel="linear_geglu")
    check_kernel(call)


def run_trial(trial, *variant, dtype=torch.float16):
    """With room to spare, since a GPU's FP8 products keep fewer bits than the interpreter's."""
    outcomes = list(trial(torch.device("cpu"), dtype, *variant))
    failure = trials.why_wrong(each._replace(tolerance=each.tolerance / 1.6) for each in outcomes)
    assert outcomes and failure is None, failure


def failure_of(run):
    try:
        run()
    except Exception:
        return traceback.format_exc()
    return None


def adjust_interpreter():
    from triton.runtime import interpreter
    from triton.runtime.interpreter import TensorHandle, _patch_lang_tensor
    from triton.runtime.interpreter import interpreter_builder as builder

    # It works out an overflow check for every integer op, and outside debug mode throws it away.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    def fused_multiply_add(x, y, z):
        """A GPU does not round the product, and Triton 3.6's interpreter does."""
        return TensorHandle((x.data.astype(float) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    def with_boolean_mask(access, position):
        """Triton 3.9's interpreter broadcasts a scalar comparison as integers, then refuses that mask."""

        def call(*args, **options):
            if isinstance(args[position], TensorHandle):
                args[position].data = args[position].data.astype(bool, copy=False)
            return access(*args, **options)

        return call

    def patch_tensor(tensor, scope):
        """Triton 3.6's interpreter calls `int` on arrays of one element, which NumPy 2.4 refuses."""
        _patch_lang_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
    builder.create_fma = fused_multiply_add
    builder.create_masked_load = with_boolean_mask(builder.create_masked_load, 1)
    builder.create_masked_store = with_boolean_mask(builder.create_masked_store, 2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    from tests.ops import gluon  # needs Triton, unlike `runs`

    gluon.install()
    adjust_interpreter()
    table = runs()
    for line in sys.stdin:
        print(json.dumps({name: failure_of(table[name]) for name in json.loads(line)}), flush=True)
