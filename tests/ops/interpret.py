"""Run as a script under TRITON_INTERPRET=1, which must be set before Triton is imported.

Answers each line of input, a JSON list of runs, with each run's traceback, or null where it passed.
"""

import dataclasses
import json
import re
import sys
import traceback

import torch

from tests.ops.cases import RANDOM_CASES, Draw, check_kernel
from tests.ops.catalog import ODD_CASES


def runs():
    """Name -> (case, dtype, slice offset). An offset of 8 keeps vectors aligned, and 1 forces a copy."""
    table = {}
    for index, (name, case) in enumerate((ODD_CASES | RANDOM_CASES).items()):
        table[f"{name}-fp16"] = case, torch.float16, (8, 0, 8, 1)[index % 4]
        # The tensor cores would round fp32 operands, so these leave them to PyTorch.
        if name in ODD_CASES and not re.search("attention|conv|fp8|moments", name.split("-")[0]):
            table[f"{name}-fp32"] = case, torch.float32, (0, 8)[index % 2]
    return table


def run(case, dtype, sliced):
    call = case(Draw("cpu", dtype, sliced))
    if call.op.__name__ == "linear_geglu" and dtype == torch.float16 and call.args[0].shape[-1] % 8 == 0:
        call = call._replace(kernel="linear_geglu")
    try:
        check_kernel(call)
    except Exception:
        return traceback.format_exc()
    return None


def skip_unread_overflow_checks():
    """The interpreter works one out for every integer op, and outside debug mode throws it away."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


if __name__ == "__main__":
    torch.set_num_threads(1)
    from tests.ops import gluon  # needs Triton, unlike `runs`

    gluon.install()
    skip_unread_overflow_checks()
    table = runs()
    for line in sys.stdin:
        print(json.dumps({name: run(*table[name]) for name in json.loads(line)}), flush=True)
