"""Compile a program's kernels side by side, where its first run would compile them one by one."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from compilefast.errors import is_ours
from compilefast.ops import dispatch, library, trials

_MAX_THREADS = 8  # Triton's front end holds the GIL, so more gain nothing.


def is_kernel_op(target: Any) -> bool:
    package = getattr(target, "__module__", None) or ""
    return package.startswith(f"{__package__}.") and package != library.__name__


@contextlib.contextmanager
def starting_triton(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile, have Triton hash its own files and build its helpers, which takes up to a second."""
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    if device is None or dispatch.is_probed(device):
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_probe_on, torch.cuda.current_stream(device))  # a failure recurs where it is needed
        yield


def _probe_on(stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        stream.query()  # gives this thread a CUDA context
        dispatch.why_no_kernels(stream.device)


def compile_kernels(calls: Iterable[Callable[[], Any]]) -> None:
    """Make each call with its launches left out, and compile the kernels that it asked for."""
    jobs: dict[Any, Any] = {}
    on_trial = set()
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:

        def submit(kernel: Any, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]) -> None:
            # Triton takes a dtype in place of an aligned tensor, which spares holding the memory.
            stand_ins = [arg.dtype if isinstance(arg, Tensor) else arg for arg in args]
            key = (
                kernel,
                device,
                *options.items(),
                *(arg for arg in stand_ins if isinstance(arg, torch.dtype)),
            )
            if trials.is_running():
                on_trial.add(kernel)
            if key not in jobs:
                jobs[key] = pool.submit(_compile, kernel, device, stand_ins, options)

        with dispatch.launches_diverted(submit):
            for call in calls:
                call()
    for (kernel, *_), job in jobs.items():
        error = job.exception()
        # A kernel on trial meets its failure again there, and is turned off with that reason.
        if error and not (kernel in on_trial and is_ours(error)):
            raise error


def _compile(kernel: Any, device: torch.device, args: list[Any], options: dict[str, Any]) -> None:
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # gives this thread a CUDA context to load the kernel into
        kernel.warmup(*args, grid=(1,), **options)[1, 1, 1]  # indexing builds its launcher, too
