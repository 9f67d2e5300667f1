"""The processes of a run, and which of them may share the device's memory."""

from dataclasses import dataclass
from typing import Literal

from compilefast.bench.catalog import MODELS
from compilefast.bench.results import Row, Workload
from compilefast.bench.running.process import Worker
from compilefast.bench.variants import EAGER, VARIANTS, Variant

GIB = 2**30
PROCESS_BYTES = 0.75 * GIB  # a CUDA context with its libraries, or on the CPU the interpreter
MEGAPIXEL_BYTES = 4 * GIB  # decoding 1024x1024 pixels in half precision
DERIVED_WEIGHTS_SHARE = 0.2  # packed copies, until a process has measured them

Role = Literal["cold", "reference", "timed"]
COMMANDS: dict[Role, tuple[str, ...]] = {
    "cold": ("load", "build", "start"),  # fills its caches, and exits after the first image
    "reference": ("load", "build", "reference"),
    "timed": ("load", "build", "start", "check"),  # then waits for the rounds
}


@dataclass(eq=False)
class Job:
    role: Role
    workload: Workload
    variant: Variant
    rows: list[Row]  # one, but a reference serves all of its workload's
    alone: bool = False  # a second try, after it ran out of memory beside others
    worker: Worker | None = None
    admitted: bool = False  # memory is set aside for it
    commands_done: int = 0
    had_company: bool = False
    resident_bytes: int | None = None  # measured, where known

    @property
    def name(self) -> str:
        variant = "fp32 reference" if self.role == "reference" else self.variant.name
        return f"{self.workload.model} {variant}" + (" (cold)" if self.role == "cold" else "")

    @property
    def next_command(self) -> str | None:
        commands = COMMANDS[self.role]
        return commands[self.commands_done] if self.commands_done < len(commands) else None

    @property
    def busy(self) -> bool:
        return self.worker is not None and self.worker.command is not None


def reference_job(workload: Workload, rows: list[Row]) -> Job:
    return Job("reference", workload, VARIANTS[EAGER], rows)


def longest_first(jobs: list[Job]) -> list[Job]:
    def order(job: Job) -> tuple[bool, bool, float]:
        slow_compile = job.role == "cold" and job.variant.startup == "minutes"
        return job.role == "timed", not slow_compile, -MODELS[job.workload.model].compile_effort

    return sorted(jobs, key=order)


def next_to_admit(jobs: list[Job], budget: float) -> list[Job]:
    """One job that prepares, or all timed jobs of one workload, so that their rounds can interleave."""
    admitted = [job for job in jobs if job.admitted]
    if any(job.alone for job in admitted):
        return []
    for batch in _candidates(jobs):
        if not admitted:
            while len(batch) > 1 and memory_needed(batch) > budget:
                batch = batch[:-1]
            return batch
        if not batch[0].alone and memory_needed(admitted + batch) <= budget:
            return batch
    return []


def _candidates(jobs: list[Job]) -> list[list[Job]]:
    waiting = [job for job in jobs if not job.admitted]
    # Timed jobs keep their memory until every other process is quiet, so they come last.
    if preparing := [[job] for job in waiting if job.role != "timed"]:
        return preparing
    timed = [job for job in jobs if job.admitted and job.role == "timed"]
    if timed and all(job.next_command is None for job in timed):
        return []  # a newcomer would hold up those that are ready
    unprepared = {job.workload for job in jobs if job.role != "timed"}
    batches: dict[object, list[Job]] = {}
    for job in waiting:
        if job.workload not in unprepared:
            batches.setdefault(job if job.alone else job.workload, []).append(job)
    # If a batch has to be split, the compiled variants stay together: theirs are the close races.
    return [sorted(batch, key=lambda job: job.variant.startup == "none") for batch in batches.values()]


def memory_needed(jobs: list[Job]) -> float:
    """Timed jobs run one at a time and release what they can, so they share one image's working memory."""
    shared = max((_working_bytes(job.workload) for job in jobs if job.role == "timed"), default=0.0)
    return shared + sum(PROCESS_BYTES + _held_bytes(job) for job in jobs)


def _held_bytes(job: Job) -> float:
    if job.resident_bytes is not None:
        return job.resident_bytes
    workload = job.workload
    weights = 0 if workload.tiny else MODELS[workload.model].parameters * _item_bytes(workload)
    if job.role == "reference":
        return (weights + _working_bytes(workload)) * 4 / _item_bytes(workload)
    if job.variant.startup == "none":
        return weights
    derived = DERIVED_WEIGHTS_SHARE * weights if job.variant.startup == "seconds" else 0
    return weights + derived + _working_bytes(workload)  # CUDA graphs keep their working memory


def _working_bytes(workload: Workload) -> float:
    megapixels = workload.height * workload.width * workload.batch / 2**20
    upcast = workload.scheduler == "published" and workload.model.startswith("sdxl")
    return GIB / 4 + MEGAPIXEL_BYTES * megapixels * (4 if upcast else _item_bytes(workload)) / 2


def _item_bytes(workload: Workload) -> int:
    return 4 if workload.dtype == "fp32" else 2
