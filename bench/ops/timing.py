"""Times calls inside a CUDA graph. Operands that fit stay in L2, as activations do between ops."""

import statistics
from collections.abc import Callable, Iterable

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

Calls = dict[str, Callable[[], object]]


def random(*shape: int, std: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16) * std


def microseconds(call: Callable[[], object], repeats: int = 20) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / repeats


def report(title: str, calls_for: Callable[..., Calls], shapes: Iterable[tuple[int, ...]]) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The micro-benchmarks need a CUDA device.")
    table = Table(title=title, caption=f"microseconds, fp16, {torch.cuda.get_device_name()}")
    for shape in shapes:
        calls = calls_for(*shape)
        if not table.columns:
            for name in ("shape", *calls):
                table.add_column(name, justify="right")
        table.add_row(str(shape), *(f"{microseconds(call):.1f}" for call in calls.values()))
    Console().print(table)
