"""Compile what the launchers would launch on a given card, with no GPU: the ops run on meta tensors."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from compilefast.ops import dispatch

# The multiprocessors of an A100, RTX 3060, RTX 4090, H100, B200 and RTX 5070.
MULTIPROCESSORS = {80: 108, 86: 28, 89: 128, 90: 132, 100: 148, 120: 48}
CARDS = {number: dispatch.Card(divmod(number, 10), count) for number, count in MULTIPROCESSORS.items()}


@contextlib.contextmanager
def compiling_for(architecture, card=None):
    """Yields a list that collects the compiled kernel of each launch. A `card` may choose other paths."""
    card = card or CARDS[architecture]
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled = []

    def launch(kernel, grid, device, *args, **options):
        compiled.append(
            kernel.run(*args, grid=grid, warmup=True, **options, **dispatch.launch_options(device))
        )

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        mock.patch.multiple(dispatch, launch=launch, card=lambda _: card, why_no_kernels=lambda _: None),
    ):
        yield compiled


@contextlib.contextmanager
def variants_for(architecture):
    """Yields a set that collects (kernel's name, Triton's own key) of each compilation, and compiles none."""
    variants = set()

    def note(kernel, key, *_):
        variants.add((kernel.__name__, str(key)))

    # Under a name of its own, the device has no kernels in Triton's cache.
    with (
        compiling_for(architecture),
        mock.patch("triton.runtime.jit.driver.active.get_current_device", lambda: f"no sm_{architecture}"),
        mock.patch.object(triton.JITFunction, "_do_compile", note),
    ):
        yield variants


def _dump(kernel, what):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, cubin], text=True)


def resources(kernel):
    """Registers and bytes of stack (spills) of one thread."""
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage")).groups()
    return int(registers), int(stack)


def sums_of_unset_registers(kernel):
    """The ptxas of Triton 3.6 can lose the start of a Hopper product's descriptor, and add to garbage."""
    written, found = set(), []
    for name, operands in re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*) ([^;]*);", _dump(kernel, "-sass")):
        if result := re.match(r"(?:U?P\w, )?UR(\d+),(.*)", operands):
            if name.startswith("UIADD3") and set(map(int, re.findall(r"UR(\d+)", result[2]))) - written:
                found.append(f"{name} {operands}")
            written.update(range(int(result[1]), int(result[1]) + (2 if re.search("64$|WIDE", name) else 1)))
    return found


def barriers_with_reusable_memory(kernel):
    """Those that no partition of a Gluon kernel takes. Triton may place other data on top of them."""
    ir = kernel.asm["ttgir"]
    barriers = set(re.findall(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<\d+x1xi64", ir))
    assert barriers
    return barriers - set(re.search(r"ttg\.warp_specialize\((.*?)\)", ir)[1].split(", "))
