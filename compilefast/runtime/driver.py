"""The few calls of the GPU's driver that PyTorch has no way to make."""

import ctypes
import functools
import os
from ctypes import byref, c_int, c_uint, c_ulonglong, c_void_p

import torch

_NON_BLOCKING = 1  # it does not wait for the default stream, nor that for it
_THREAD_LOCAL = 1
_USE_NODE_PRIORITY = 8
_OUT_OF_MEMORY = 2


def new_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """One that nobody else has. `torch.cuda.Stream()` hands out the same 32 in turn, to all who ask."""
    handle = c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # gives this thread a context
        _call("StreamCreateWithPriority", byref(handle), c_uint(_NON_BLOCKING), c_int(priority))
    return torch.cuda.ExternalStream(handle.value, device)


def begin_capture(stream: torch.cuda.Stream) -> None:
    _call("StreamBeginCapture_v2", c_void_p(stream.cuda_stream), c_int(_THREAD_LOCAL))


def end_capture(stream: torch.cuda.Stream) -> c_void_p:
    """Returns the graph, ready to launch."""
    graph, executable = c_void_p(), c_void_p()
    _call("StreamEndCapture", c_void_p(stream.cuda_stream), byref(graph))
    try:
        _call("GraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(_USE_NODE_PRIORITY))
    finally:
        _call("GraphDestroy", graph)
    return executable


def launch(executable: c_void_p, stream_handle: int) -> None:
    _call("GraphLaunch", executable, c_void_p(stream_handle))


def destroy(executable: c_void_p) -> None:
    _call("GraphExecDestroy", executable)


def _call(name: str, *args: object) -> None:
    library, prefix = _library()
    if status := getattr(library, prefix + name)(*args):
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{prefix}{name} failed with error {status}")


@functools.cache
def _library() -> tuple[ctypes.CDLL, str]:
    if torch.version.hip:
        return ctypes.CDLL("libamdhip64.so"), "hip"
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"), "cu"
