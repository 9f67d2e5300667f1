"""What the runner is given to work with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compilefast.bench.results import Row
from compilefast.bench.running.ledger import Ledger


@dataclass(frozen=True)
class Limits:
    jobs: int  # workers that may be busy at once
    memory_bytes: float
    timeout_s: float  # for each command to a worker
    stop_after_s: float | None = None


@dataclass(frozen=True)
class Part:
    """One of the runs that share the machine, each with its own result file."""

    ledger: Ledger
    folder: Path  # for its workers' caches and logs
    prompts: list[str]
    profile: bool = False
    top_kernels: list[tuple[Row, Any]] = field(default_factory=list)
