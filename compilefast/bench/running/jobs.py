"""The processes of a run, and the commands that each one gets."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from compilefast.bench.models.catalog import MODELS
from compilefast.bench.results import SERVING, Row, Workload
from compilefast.bench.running.process import Worker
from compilefast.bench.variants import OFFLOADS, Variant

if TYPE_CHECKING:
    from compilefast.bench.running.ledger import Ledger

ENDURANCE_REFERENCES = ("eager_endurance", "fp32_endurance")
REFERENCES = ("reference", *ENDURANCE_REFERENCES)
MEASURED = ("cold", "timed")  # the roles whose start-up is a figure of their row
# A role's commands after "load" and "build", and about how long they take where a cold Inductor takes 1.
_ROLES = {
    "cold": (("start",), 0.1),  # fills its caches, and exits after the first image
    "reference": (("reference",), 0.05),
    "endurance": (("start", "endurance"), 1.2),  # untimed, so it runs beside others
    "eager_endurance": (("eager_endurance",), 0.6),
    "fp32_endurance": (("fp32_endurance",), 1.1),
    "timed": (("start", "check"), 1.0),  # then waits for the rounds
}


@dataclass(eq=False)
class Job:
    role: str
    workload: Workload  # as the rows', but with the checkpoints' whole paths
    variant: Variant
    rows: list[Row]  # one, but a reference serves several
    ledger: "Ledger"
    alone: bool = False  # a second try, after it ran out of memory beside others
    worker: Worker | None = None
    admitted: bool = False  # memory is set aside for it
    commands_done: int = 0
    had_company: bool = False
    resident_bytes: int | None = None  # measured, where known

    def again(self, alone: bool) -> "Job":
        """The same work, for a new process."""
        return Job(self.role, self.workload, self.variant, self.rows, self.ledger, alone)

    @property
    def name(self) -> str:
        who = "" if self.role in REFERENCES else f" {self.variant.name}"
        role = "" if self.role == "timed" else f" ({self.role.replace('_', ' ')})"
        return f"{self.workload.label}{who}{role}"

    @property
    def cache_folder(self) -> Path:
        return self.ledger.folder / self.ledger.label(self.rows[0])

    @property
    def cache_mark(self) -> Path:
        """The file that a cold job leaves, once it has filled the row's caches."""
        return self.cache_folder / "filled"

    @property
    def log(self) -> Path:
        return Path(f"{self.cache_folder}.{self.role}.log")

    @property
    def group(self) -> tuple["Ledger", Workload]:
        """Timed jobs of one group take turns in the same rounds."""
        return self.ledger, self.workload

    @property
    def copies(self) -> int:
        """How many of its processes are on the first GPU, which all other jobs use too."""
        return math.ceil(self.variant.processes / self.ledger.run.environment.gpus)

    @property
    def serves(self) -> bool:
        return self.workload.kind == SERVING

    @property
    def skips_offloading(self) -> bool:
        """Offloading changes no value, and is slow. A checkpoint may need it, and a cap needs its peak."""
        is_needed = self.workload.checkpoint or any(row.memory_limit for row in self.rows)
        return self.role in REFERENCES and self.workload.setup in OFFLOADS and not is_needed

    @property
    def compiles_for_minutes(self) -> bool:
        return self.variant.startup == "minutes"

    @property
    def may_pause(self) -> bool:
        """Whether it is in a long compile, of which only the length is measured."""
        is_compiling = self.compiles_for_minutes and self.next_command in ("start", "check")
        return is_compiling and self.role == "timed" and not self.serves

    @property
    def starts_alone(self) -> bool:
        return self.ledger.start_alone and self.role in MEASURED

    @property
    def next_command(self) -> str | None:
        """None once it is prepared."""
        own = _ROLES[self.role][0]
        if self.role == "timed" and self.serves:
            # The check would warm the stream up, so it comes later. A long compile cannot wait for quiet.
            own = ("start", "open_stream") if self.compiles_for_minutes else ("start",)
        return next(iter(("load", "build", *own)[self.commands_done :]), None)

    @property
    def quiet_commands(self) -> tuple[str, ...]:
        """What a timed job does before its rounds, once no other worker is busy."""
        if not self.serves:
            return ()
        return ("stream", "changes", "check") if self.rows[0].takes_changes else ("stream", "check")

    @property
    def busy(self) -> bool:
        return self.worker is not None and self.worker.command is not None

    @property
    def has_begun(self) -> bool:
        """Whether it has been told to build its model. Before that it has only imported libraries."""
        return self.commands_done + self.busy > 1

    def waits_for(self, other: "Job") -> bool:
        return other.role != "timed" and other.group == self.group


def longest_first(jobs: list[Job]) -> list[Job]:
    """Timed jobs come last, run by run, so that a command which is cut off has finished its first runs."""
    ledgers = list(dict.fromkeys(job.ledger for job in jobs))

    def order(job: Job) -> tuple[int, float]:
        duration = 1 if job.role == "cold" and job.compiles_for_minutes else _ROLES[job.role][1]
        place = 1 + ledgers.index(job.ledger) if job.role == "timed" else 0
        return place, -duration * MODELS[job.workload.model].compile_effort

    return sorted(jobs, key=order)
