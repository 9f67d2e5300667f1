"""Compile a program's kernels side by side, where its first run would compile them one by one.

Those that Triton's cache lacks go to helper processes, if they are many. Each is then loaded here, which
compiles it if no helper has.
"""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilefast.counters import log
from compilefast.errors import is_ours, reason_of
from compilefast.ops import dispatch, library, toolchain, trials
from compilefast.ops.compilers import ledger, pool
from compilefast.ops.compilers.helper import Cache
from compilefast.ops.compilers.variant import Variant

_MAX_THREADS = 8  # Triton's front end holds the GIL, so more gain nothing.
_MAX_ERRANDS = 16
FEWEST_FOR_HELPERS = 6  # Threads compile fewer kernels in about the time that helpers take to start.
# Of what helpers are offered. A forecast's lie between these.
_FOR_OTHER_SIZES, _AWAITED = 0, 100

Calls = Iterable[Callable[[], Any]]
# Given the GPU and its cache, returns work that a later call is likely to need, to be done side by side.
Forecast = Callable[[torch.device, Cache], Calls]

# By the object that each is about. They are used up by the next watched call on a GPU.
forecasts: weakref.WeakKeyDictionary[Any, Forecast] = weakref.WeakKeyDictionary()


class _Wanted(NamedTuple):
    variant: Variant
    device: torch.device


def is_kernel_op(target: Any) -> bool:
    package = getattr(target, "__module__", None) or ""
    return package.startswith(f"{__package__}.") and package != library.__name__


@contextlib.contextmanager
def starting_triton(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile, have Triton hash its own files and build its helpers, and act on the forecasts."""
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    errands = _errands(device) if device else []
    if not device or not errands:
        yield
        return
    stream = torch.cuda.current_stream(device)
    with ThreadPoolExecutor(_MAX_ERRANDS) as threads:
        running = [threads.submit(_run_errand, errand, stream) for errand in errands]
        yield
    for each in running:
        each.result()


def _errands(device: torch.device) -> list[Callable[[], Any]]:
    pending = [forecast for owner in list(forecasts) if (forecast := forecasts.pop(owner, None))]
    if not dispatch.card(device).has_async_copies or dispatch.EVERY_KERNEL in dispatch.kernels_off(device):
        return []
    errands: list[Callable[[], Any]] = [] if dispatch.is_probed(device) else [lambda: _probe(device)]
    for forecast in pending if pending and pool.size() else ():
        with _failure_noted():
            errands += forecast(device, cache_for(device))
    return errands


def _probe(device: torch.device) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(toolchain.hash_triton)  # a failure recurs in the probe
        toolchain.build_driver()
    dispatch.why_no_kernels(device)


def _run_errand(errand: Callable[[], Any], stream: torch.cuda.Stream) -> None:
    with _failure_noted(), torch.cuda.stream(stream):
        stream.query()  # gives this thread a CUDA context
        errand()


@contextlib.contextmanager
def _failure_noted() -> Iterator[None]:
    """Of work that is only done early. If the failure matters, it recurs where the work is needed."""
    try:
        yield
    except Exception as error:
        if not is_ours(error):
            raise
        log(logging.INFO, f"some work could not be done ahead of time ({reason_of(error)})")


def cache_for(device: torch.device) -> Cache:
    """By the card that it is, whichever it passes for."""
    with dispatch.hopper_kernels(allowed=True):
        major, minor = dispatch.card(device).capability
    return Cache(str(toolchain.triton.knobs.cache.dir), 10 * major + minor)


def compile_ahead(calls: Calls, urgency: int) -> None:
    """Have helpers compile what these calls would launch, and do not wait. `urgency` is 1 or more."""
    _offer(_wanted_by(calls, every_variant=True)[0], urgency)


def compile_kernels(calls: Calls, again: Calls | None = None) -> None:
    """Make each call with its launches left out, and compile the kernels that it asked for.

    Given the same calls `again`, it leaves the variants that only other sizes launch to helpers, if any.
    """
    wanted, on_trial = _wanted_by(calls, every_variant=True)
    helpers, missing = pool.current(), _missing(wanted)
    are_many = len(missing) >= FEWEST_FOR_HELPERS
    if are_many:
        helpers.start(len(missing))
    if missing and helpers.is_running:
        _offer(missing, _FOR_OTHER_SIZES)
        wanted, on_trial = (wanted, on_trial) if again is None else _wanted_by(again, every_variant=False)
        _offer(wanted, _AWAITED)
        for variant, device in () if are_many else wanted:  # rather than queue behind a forecast's
            helpers.withdraw(cache_for(device), variant)
    # Those that are ready come first, and are loaded while the helpers work.
    late = {each.variant.name for each in missing}
    wanted.sort(key=lambda each: each.variant.name in late)
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
        jobs = [threads.submit(_obtain, *each) for each in wanted]
    for (variant, _), job in zip(wanted, jobs, strict=True):
        error = job.exception()
        # A kernel on trial meets its failure again there, and is turned off with that reason.
        if error and not (variant.kernel in on_trial and is_ours(error)):
            raise error


def _wanted_by(calls: Calls, every_variant: bool) -> tuple[list[_Wanted], set[Any]]:
    """Also returns the kernels that are on trial."""
    wanted: dict[tuple[str, torch.device], _Wanted] = {}
    on_trial = set()

    def note(kernel: Any, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        variant = Variant.of(kernel, args, options)
        wanted.setdefault((variant.name, device), _Wanted(variant, device))
        if trials.is_running():
            on_trial.add(kernel)

    with dispatch.launches_diverted(note, every_variant):
        for call in calls:
            call()
    return list(wanted.values()), on_trial


def _missing(wanted: list[_Wanted]) -> list[_Wanted]:
    return [each for each in wanted if not ledger.has(cache_for(each.device), each.variant.name)]


def _offer(wanted: list[_Wanted], urgency: int) -> None:
    for device in {each.device for each in wanted}:
        with _failure_noted():
            pool.current().offer(cache_for(device), [v for v, own in wanted if own == device], urgency)


def _obtain(variant: Variant, device: torch.device) -> None:
    cache = cache_for(device)
    pool.current().wait_for(cache, variant)
    _compile(variant, device)
    if not ledger.has(cache, variant.name):
        ledger.add(cache, variant.name)


def _compile(variant: Variant, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # gives this thread a CUDA context to load the kernel into
        variant.compile()[1, 1, 1]  # indexing builds its launcher, too
