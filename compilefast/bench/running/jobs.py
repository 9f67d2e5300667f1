"""The processes of a run, and which of them may share the device's memory."""

from dataclasses import dataclass, field
from typing import Literal

from compilefast.bench.catalog import MODELS
from compilefast.bench.results import SERVING, Row, Workload
from compilefast.bench.running.process import Worker
from compilefast.bench.variants import COMPILEFAST, Variant

GIB = 2**30
PROCESS_BYTES = 0.75 * GIB  # a CUDA context with its libraries, or on the CPU the interpreter
MEGAPIXEL_BYTES = 4 * GIB  # decoding 1024x1024 pixels in half precision
DERIVED_WEIGHTS_SHARE = 0.55  # packed and transformed copies, until a process has measured them
LEEWAY_BYTES = 2 * GIB  # over the plan, for a process that is held to it
COMPILED_WORKING_SHARE = 0.7  # of eager's, as fusions save memory; 0.45 to 0.66 was measured
DECODE_SHARE = 0.7  # the part of that which only the decoder needs
DECODES_AT_ONCE = 2
# A start-up of seconds keeps the GPU or many cores busy, so more than this many at once would stretch it.
MAX_QUICK_STARTS = 2
MAX_COMPILES_BESIDE_QUICK_START = 2  # each of Inductor's takes several cores in bursts
LORAS_SHARE = 0.15  # a soak's LoRAs
MERGED_SHARE = 0.3  # the weights that they are merged into

Role = Literal["cold", "reference", "soak", "eager twin", "fp32 twin", "timed"]
TWINS: tuple[Role, ...] = ("eager twin", "fp32 twin")
COMMANDS: dict[Role, tuple[str, ...]] = {
    "cold": ("load", "build", "start"),  # fills its caches, and exits after the first image
    "reference": ("load", "build", "reference"),
    "soak": ("load", "build", "start", "soak"),  # untimed, so it runs beside others
    "eager twin": ("load", "build", "eager_twin"),
    "fp32 twin": ("load", "build", "fp32_twin"),
    "timed": ("load", "build", "start", "check"),  # then waits for the rounds
}
# Roughly how long each takes, where torch.compile's first image of the same model takes 1.
_DURATIONS: dict[Role, float] = {
    "soak": 1.2,
    "eager twin": 0.6,
    "fp32 twin": 1.1,
    "cold": 0.1,
    "reference": 0.05,
}


@dataclass(eq=False)
class Job:
    role: Role
    workload: Workload
    variant: Variant
    rows: list[Row]  # one, but a reference or a twin serves several of its workload's
    part: int = 0  # which of the command's runs it belongs to
    alone: bool = False  # a second try, after it ran out of memory beside others
    may_go_ahead: bool = True
    worker: Worker | None = None
    admitted: bool = False  # memory is set aside for it
    commands_done: int = 0
    had_company: bool = False
    resident_bytes: int | None = None  # measured, where known
    commands: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.commands = COMMANDS[self.role]
        if self.role == "timed" and self.serves:
            # The check would warm the stream up, so it comes later. Minutes of compiling cannot wait for a
            # quiet machine.
            opening = ("open_stream",) if self.variant.startup == "minutes" else ()
            self.commands = ("load", "build", "start", *opening)

    def again(self, alone: bool) -> "Job":
        """The same work, for a new process."""
        return Job(self.role, self.workload, self.variant, self.rows, self.part, alone, may_go_ahead=False)

    @property
    def group(self) -> tuple[int, Workload]:
        """Timed jobs of one group take turns in the same rounds."""
        return self.part, self.workload

    @property
    def goes_ahead(self) -> bool:
        """Whether it starts long before the rest of its group, which would only hold memory meanwhile."""
        return self.may_go_ahead and "open_stream" in self.commands

    @property
    def is_quick_cold(self) -> bool:
        return self.role == "cold" and self.variant.startup != "minutes"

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
        if self.role == "reference":
            return f"{self.workload.label} fp32 reference"
        if self.role in TWINS:
            return f"{self.workload.label} {self.role}"
        role = "" if self.role == "timed" else f" ({self.role})"
        return f"{self.workload.label} {self.variant.name}{role}"

    @property
    def next_command(self) -> str | None:
        return self.commands[self.commands_done] if self.commands_done < len(self.commands) else None

    @property
    def busy(self) -> bool:
        return self.worker is not None and self.worker.command is not None


def longest_first(jobs: list[Job]) -> list[Job]:
    """Timed jobs come last, run by run, so that a command which is cut off has finished its first runs."""

    def order(job: Job) -> tuple[bool, int, float]:
        effort = MODELS[job.workload.model].compile_effort
        if job.goes_ahead:
            return False, 0, -3 * effort  # it compiles again, and for longer, at its second size
        if job.role == "timed":
            return True, job.part, -effort
        is_slow = job.role == "cold" and job.variant.startup == "minutes"
        return False, 0, -effort * (1 if is_slow else _DURATIONS[job.role])

    return sorted(jobs, key=order)


def next_to_admit(jobs: list[Job], budget: float) -> list[Job]:
    """One job that prepares, or the timed jobs of one group, so that their rounds can interleave."""
    admitted = [job for job in jobs if job.admitted]
    if any(job.alone for job in admitted):
        return []
    for batch in _candidates(jobs, budget):
        if not admitted:
            while len(batch) > 1 and memory_needed(batch) > budget:
                batch = batch[:-1]
            return batch
        if not batch[0].alone and memory_needed(admitted + batch) <= budget:
            return batch
    return []


def is_awaiting_its_group(job: Job, jobs: list[Job]) -> bool:
    return job.goes_ahead and any(other.group == job.group and not other.admitted for other in jobs)


def _candidates(jobs: list[Job], budget: float) -> list[list[Job]]:
    waiting = [job for job in jobs if not job.admitted]
    # Timed jobs keep their memory until every other process is quiet, so they come last.
    preparing = [job for job in waiting if job.role != "timed" or _has_room_ahead(job, jobs, budget)]
    if first_tries := [job for job in preparing if not job.alone]:
        # One that has to wait for its turn should hold no memory meanwhile.
        has_turn = _has_room_for_quick_cold(jobs)
        return [[job] for job in first_tries if has_turn or not job.is_quick_cold]
    present = [job for job in jobs if job.admitted and not is_awaiting_its_group(job, jobs)]
    if present and all(job.next_command is None for job in present):
        return []  # a newcomer would hold up those that are ready
    unprepared = {job.group for job in jobs if job.role != "timed"}
    batches: dict[object, list[Job]] = {}
    for job in waiting:
        if job.group not in unprepared:
            batches.setdefault(job if job.alone else job.group, []).append(job)
    # If a batch has to be split, the compiled variants stay together: theirs are the close races.
    timed = [sorted(batch, key=lambda job: job.variant.startup == "none") for batch in batches.values()]
    # A second try may take minutes with the whole device, so all that can be timed goes before it.
    return timed + [[job] for job in preparing]


def _has_room_for_quick_cold(jobs: list[Job]) -> bool:
    cold = [job for job in jobs if job.admitted and job.role == "cold"]
    quick = sum(job.is_quick_cold for job in cold)
    return quick < MAX_QUICK_STARTS and len(cold) - quick <= MAX_COMPILES_BESIDE_QUICK_START


def _has_room_ahead(job: Job, jobs: list[Job], budget: float) -> bool:
    """It keeps its memory for long, so any one job that prepares, and its own group, must fit beside it."""
    if not job.goes_ahead:
        return False
    ahead = [other for other in jobs if other.goes_ahead and (other.admitted or other is job)]
    group = [other for other in jobs if other.group == job.group and other.role == "timed"]
    beside = [group, *([other] for other in jobs if other.role != "timed")]
    return all(memory_needed([*ahead, *others]) <= budget for others in beside)


def memory_needed(jobs: list[Job]) -> float:
    """Timed jobs run one at a time and release what they can, so they share one image's working memory."""
    shared = max((_image_bytes(job) for job in jobs if job.role == "timed"), default=0.0)
    held = {job: PROCESS_BYTES + _held_bytes(job) for job in jobs}
    # A cold compile decodes only in its last seconds, so few of them do at the same time.
    compiling = [job for job in jobs if job.role == "cold" and job.variant.startup == "minutes"]
    for job in sorted(compiling, key=_image_bytes, reverse=True)[DECODES_AT_ONCE:]:
        held[job] -= DECODE_SHARE * _image_bytes(job)
    # A second pipeline, for the LoRAs, is built only once the jobs that prepare have ended.
    timing = sum(size for job, size in held.items() if job.role == "timed") + sum(
        size + (LORAS_SHARE + MERGED_SHARE) * _weight_bytes(job.workload)
        for job, size in held.items()
        if job.role == "timed" and "changes" in job.commands_alone
    )
    return shared + max(sum(held.values()), timing)


def memory_limit(job: Job) -> float | None:
    """In fp32, cuDNN asks for workspaces of up to 16 GiB. Where it cannot have one, it takes another plan."""
    return (
        _held_bytes(job) + LEEWAY_BYTES if job.role in ("reference", "fp32 twin") and not job.alone else None
    )


def _held_bytes(job: Job) -> float:
    if job.resident_bytes is not None:
        return job.resident_bytes
    workload = job.workload
    weights, working = _weight_bytes(workload), _working_bytes(workload)
    if job.role == "reference" or job.role in TWINS:
        weights *= 1 + (LORAS_SHARE if job.role in TWINS else 0)
        return (weights + working) * (1 if job.role == "eager twin" else 4 / _item_bytes(workload))
    if job.variant.startup == "none":
        return weights
    if job.variant.startup == "minutes":  # CUDA graphs keep their working memory
        return weights + (2 * working if job.serves else _image_bytes(job))
    if job.role == "soak":  # it never releases the blocks of past sizes
        return weights * (1 + DERIVED_WEIGHTS_SHARE + LORAS_SHARE + MERGED_SHARE) + 1.5 * working
    return weights * (1 + DERIVED_WEIGHTS_SHARE) + _image_bytes(job)


def _image_bytes(job: Job) -> float:
    """A user's own variant may need as much as eager."""
    is_compiled = job.variant.startup == "minutes" or job.variant.function == COMPILEFAST
    return _working_bytes(job.workload) * (COMPILED_WORKING_SHARE if is_compiled else 1)


def _weight_bytes(workload: Workload) -> float:
    return 0 if workload.tiny else MODELS[workload.model].parameters * _item_bytes(workload)


def _working_bytes(workload: Workload) -> float:
    megapixels = workload.height * workload.width * workload.batch / 2**20
    upcast = workload.scheduler == "published" and workload.model.startswith("sdxl")
    return GIB / 4 + MEGAPIXEL_BYTES * megapixels * (4 if upcast else _item_bytes(workload)) / 2


def _item_bytes(workload: Workload) -> int:
    return 4 if workload.dtype == "fp32" else 2
