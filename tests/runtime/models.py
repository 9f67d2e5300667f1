"""Plain models for the tests of how we share a GPU."""

import contextlib
import gc
import sys
import threading

import torch
from torch import nn


def layers(count=4, width=64, dtype=torch.float32):
    torch.manual_seed(0)
    pairs = ((nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(count))
    return nn.Sequential(*(layer for pair in pairs for layer in pair)).to("cuda", dtype).requires_grad_(False)


def in_eager(model, x):
    return model.forward(x)


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def memory_capped(limit):
    release_to = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(release_to)


@contextlib.contextmanager
def all_the_while(work):
    """Another thread repeats `work`, and takes turns with this one as often as Python allows."""
    stop, errors, interval = threading.Event(), [], sys.getswitchinterval()

    def repeat():
        while not stop.is_set():
            try:
                work()
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=repeat)
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors
