"""The processes of a run, and which of them may share the device's memory."""

from dataclasses import dataclass, field
from typing import Literal

from compilefast.bench.catalog import MODELS
from compilefast.bench.results import SERVING, Row, Workload
from compilefast.bench.running.process import Worker
from compilefast.bench.variants import EAGER, VARIANTS, Variant

GIB = 2**30
PROCESS_BYTES = 0.75 * GIB  # a CUDA context with its libraries, or on the CPU the interpreter
MEGAPIXEL_BYTES = 4 * GIB  # decoding 1024x1024 pixels in half precision
DERIVED_WEIGHTS_SHARE = 0.2  # packed copies, until a process has measured them
LORAS_SHARE = 0.3  # a soak's LoRAs, and the weights that they are merged into

Role = Literal["cold", "reference", "soak", "timed"]
COMMANDS: dict[Role, tuple[str, ...]] = {
    "cold": ("load", "build", "start"),  # fills its caches, and exits after the first image
    "reference": ("load", "build", "reference"),
    "soak": ("load", "build", "start", "soak"),  # untimed, so it runs beside others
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
    commands: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.commands = COMMANDS[self.role]
        if self.role == "reference" and any(row.awaits_soak for row in self.rows):
            self.commands = ("load", "build", "eager_twin", "reference", "fp32_twin")
        elif self.role == "timed" and self.serves:
            # The check would warm the stream up, so it comes later. Minutes of compiling cannot wait for a
            # quiet machine.
            opening = ("open_stream",) if self.variant.startup == "minutes" else ()
            self.commands = ("load", "build", "start", *opening)

    @property
    def serves(self) -> bool:
        return self.workload.kind == SERVING

    @property
    def commands_alone(self) -> tuple[str, ...]:
        """What a timed job does before its rounds, once no other worker is busy."""
        if not self.serves:
            return ()
        return ("stream", "changes", "check") if self.rows[0].soak_requests else ("stream", "check")

    @property
    def name(self) -> str:
        variant = "fp32 reference" if self.role == "reference" else self.variant.name
        return f"{self.workload.model} {variant}" + (
            f" ({self.role})" if self.role in ("cold", "soak") else ""
        )

    @property
    def next_command(self) -> str | None:
        return self.commands[self.commands_done] if self.commands_done < len(self.commands) else None

    @property
    def busy(self) -> bool:
        return self.worker is not None and self.worker.command is not None


def reference_job(workload: Workload, rows: list[Row]) -> Job:
    return Job("reference", workload, VARIANTS[EAGER], rows)


def longest_first(jobs: list[Job]) -> list[Job]:
    def order(job: Job) -> tuple[bool, bool, float]:
        slow_compile = (job.role == "cold" or job.serves) and job.variant.startup == "minutes"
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
    # A soak and its twin take minutes, in which stock can compile.
    unprepared = {
        job.workload for job in jobs if job.role == "cold" or (job.role != "timed" and not job.serves)
    }
    batches: dict[object, list[Job]] = {}
    for job in waiting:
        if job.workload not in unprepared:
            batches.setdefault(job if job.alone else job.workload, []).append(job)
    # If a batch has to be split, the compiled variants stay together: theirs are the close races.
    return [sorted(batch, key=lambda job: job.variant.startup == "none") for batch in batches.values()]


def memory_needed(jobs: list[Job]) -> float:
    """Timed jobs run one at a time and release what they can, so they share one image's working memory."""
    shared = max((_working_bytes(job.workload) for job in jobs if job.role == "timed"), default=0.0)
    held = {job: PROCESS_BYTES + _held_bytes(job) for job in jobs}
    # A second pipeline, for the LoRAs, is built only once the jobs that prepare have ended.
    timing = sum(
        held[job] * (2 if "changes" in job.commands_alone else 1) for job in jobs if job.role == "timed"
    )
    return shared + max(sum(held.values()), timing)


def _held_bytes(job: Job) -> float:
    if job.resident_bytes is not None:
        return job.resident_bytes
    workload = job.workload
    weights = 0 if workload.tiny else MODELS[workload.model].parameters * _item_bytes(workload)
    if job.role == "reference":
        weights *= 1 + (LORAS_SHARE if "eager_twin" in job.commands else 0)
        return (weights + _working_bytes(workload)) * 4 / _item_bytes(workload)
    if job.variant.startup == "none":
        return weights
    derived = DERIVED_WEIGHTS_SHARE * weights if job.variant.startup == "seconds" else 0
    if job.role == "soak":  # it never releases the blocks of past sizes
        derived += LORAS_SHARE * weights + _working_bytes(workload)
    return weights + derived + _working_bytes(workload)  # CUDA graphs keep their working memory


def _working_bytes(workload: Workload) -> float:
    megapixels = workload.height * workload.width * workload.batch / 2**20
    upcast = workload.scheduler == "published" and workload.model.startswith("sdxl")
    return GIB / 4 + MEGAPIXEL_BYTES * megapixels * (4 if upcast else _item_bytes(workload)) / 2


def _item_bytes(workload: Workload) -> int:
    return 4 if workload.dtype == "fp32" else 2
