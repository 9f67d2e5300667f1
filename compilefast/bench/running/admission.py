"""Which jobs start next, and how much of the device's memory they are expected to need."""

from compilefast.bench.models import checkpoints
from compilefast.bench.models.catalog import MODELS
from compilefast.bench.results import Workload
from compilefast.bench.running.jobs import ENDURANCE_REFERENCES, REFERENCES, Job
from compilefast.bench.variants import COMPILEFAST, OFFLOADS

GIB = 2**30
PROCESS_BYTES = 0.75 * GIB  # a CUDA context with its libraries, or on the CPU the interpreter
MEGAPIXEL_BYTES = 4 * GIB  # decoding 1024x1024 pixels in half precision
CAUSAL_DECODE_FACTOR = 1.5  # such a decoder's frame caches, and its norms in fp32
DERIVED_WEIGHTS_SHARE = 0.55  # a UNet's packed and transformed copies, or any model's in FP8
LEEWAY_BYTES = 2 * GIB  # over the plan, for a process that is held to it
COMPILED_WORKING_SHARE = 0.7  # of eager's, as fusions save memory; 0.45 to 0.66 was measured
DECODE_SHARE = 0.7  # the part of that which only the decoder needs
LEAN_GRAPH_SHARE = 0.4
DECODES_AT_ONCE = 2
UNBLOCKED_SHARE = 0.15  # what a transformer's reference holds in fp32: one block, and all outside the blocks
LORAS_SHARE = 0.15  # an endurance test's LoRAs
MERGED_SHARE = 0.3  # the weights that they are merged into
# A start-up of seconds keeps the GPU or many cores busy, so more than this many at once would stretch it.
MAX_QUICK_STARTS = 2
MAX_COMPILES_BESIDE_QUICK_START = 2  # each of Inductor's takes several cores in bursts


def next_to_admit(jobs: list[Job], budget: float) -> list[Job]:
    """The first candidate that fits. An empty device takes as much of the first as fits, or one job."""
    admitted = [job for job in jobs if job.admitted]
    if any(job.alone for job in admitted):
        return []
    for batch in _candidates(jobs, admitted):
        by_itself = _as_much_as_fits(batch, [], budget) or batch[:1]
        if not admitted:
            return by_itself
        beside = [] if batch[0].alone else _as_much_as_fits(batch, admitted, budget)
        # Minutes of compiling are better spent beside others, even if only the closest race stays together.
        is_slow = batch[0].compiles_for_minutes and batch[0].ledger.run.caches != "both"
        if len(beside) >= (min(2, len(by_itself)) if is_slow else len(batch)):
            return beside
    return []


def _as_much_as_fits(batch: list[Job], admitted: list[Job], budget: float) -> list[Job]:
    while batch and memory_needed(admitted + batch) > budget:
        batch = batch[:-1]
    return batch


def _candidates(jobs: list[Job], admitted: list[Job]) -> list[list[Job]]:
    """Untimed jobs one by one, then timed ones by group, then second tries, which need the whole device."""
    waiting = [job for job in jobs if not job.admitted]
    untimed = [job for job in waiting if job.role != "timed"]
    groups: dict[object, list[Job]] = {}
    for job in waiting:
        if job.role == "timed":
            groups.setdefault(job if job.alone else job.group, []).append(job)
    # If a group has to be split, the compiled variants stay together: theirs are the close races.
    timed = [sorted(group, key=lambda job: job.variant.startup == "none") for group in groups.values()]

    # Timed jobs keep their memory until every other process is quiet, so they come after the untimed ones.
    early = [group for group in timed if _starts_early(group, jobs)]
    if first_tries := [job for job in untimed if not job.alone]:
        return early + [[job] for job in first_tries if _has_its_turn(job, admitted)]
    if admitted and all(job.next_command is None for job in admitted):
        return []  # a newcomer would hold up those that are ready
    prepared = [group for group in timed if not any(map(group[0].waits_for, jobs))]
    return early + prepared + [[job] for job in untimed]


def _starts_early(group: list[Job], jobs: list[Job]) -> bool:
    """A serving row's long compiles are in its timed process, and overlap the group's endurance tests."""
    awaited = list(filter(group[0].waits_for, jobs))
    is_slow = any(job.serves and job.compiles_for_minutes for job in group)
    return is_slow and bool(awaited) and all(job.admitted and job.role != "cold" for job in awaited)


def _has_its_turn(job: Job, admitted: list[Job]) -> bool:
    """A quick cold start waits for few others to be left, and holds no memory meanwhile."""
    if job.role != "cold" or job.compiles_for_minutes:
        return True
    slow = [other.compiles_for_minutes for other in admitted if other.role == "cold"]
    return slow.count(False) < MAX_QUICK_STARTS and slow.count(True) <= MAX_COMPILES_BESIDE_QUICK_START


def memory_needed(jobs: list[Job]) -> float:
    held = {job: job.copies * (PROCESS_BYTES + _held_bytes(job)) for job in jobs}
    for job in jobs:
        if job.role == "timed" and "changes" in job.quiet_commands:
            held[job] += (LORAS_SHARE + MERGED_SHARE) * _weight_bytes(job.workload)
    # A cold compile decodes only in its last seconds, so few of them do at the same time.
    compiling = [job for job in jobs if job.role == "cold" and job.compiles_for_minutes]
    for job in sorted(compiling, key=_image_bytes, reverse=True)[DECODES_AT_ONCE:]:
        held[job] -= DECODE_SHARE * _image_bytes(job)
    # Timed jobs run one at a time and release what they can, so they share one image's working memory.
    images = (job.copies * _image_bytes(job) for job in jobs if job.role == "timed")
    return max(images, default=0.0) + sum(held.values())


def fp32_cap(job: Job) -> float | None:
    """In fp32, cuDNN asks for workspaces of up to 16 GiB. Where it cannot have one, it takes another plan."""
    is_capped = job.role in ("reference", "fp32_endurance") and not job.alone
    return _held_bytes(job) + LEEWAY_BYTES if is_capped else None


def _held_bytes(job: Job) -> float:
    if job.resident_bytes is not None and job.workload.setup not in OFFLOADS:  # those come back for an image
        return job.resident_bytes
    weights, working = _weight_bytes(job.workload), _working_bytes(job.workload)
    if job.role in REFERENCES and checkpoints.has_transformer(job.workload):
        return weights * (1 + UNBLOCKED_SHARE) + working * 4 / _item_bytes(job.workload)
    if job.role in REFERENCES:
        weights *= 1 + (LORAS_SHARE if job.role in ENDURANCE_REFERENCES else 0)
        return (weights + working) * (1 if job.role == "eager_endurance" else 4 / _item_bytes(job.workload))
    if job.variant.startup == "none":
        return weights
    if job.compiles_for_minutes:  # CUDA graphs keep their working memory, and so does a paused compile
        return weights + (2 * working if job.serves else _image_bytes(job))
    # A transformer's layers are too wide to be packed, and its graph keeps little memory.
    is_lean = checkpoints.has_transformer(job.workload) and job.variant.function == COMPILEFAST
    derived = 0 if is_lean and not job.variant.is_fp8 else DERIVED_WEIGHTS_SHARE
    if job.role == "endurance":  # it never releases the blocks of past sizes
        return weights * (1 + derived + LORAS_SHARE + MERGED_SHARE) + 1.5 * working
    return weights * (1 + derived) + _image_bytes(job) * (LEAN_GRAPH_SHARE if is_lean else 1)


def _image_bytes(job: Job) -> float:
    """A user's own variant may need as much as eager."""
    is_compiled = job.compiles_for_minutes or job.variant.function == COMPILEFAST
    return _working_bytes(job.workload) * (COMPILED_WORKING_SHARE if is_compiled else 1)


def _weight_bytes(workload: Workload) -> float:
    return 0 if workload.tiny else checkpoints.parameters(workload) * _item_bytes(workload)


def _working_bytes(workload: Workload) -> float:
    info = MODELS[workload.model]
    frames = min(info.frames, 4)  # a video is decoded in such pieces
    megapixels = workload.height * workload.width * workload.batch * frames / 2**20
    megapixels *= CAUSAL_DECODE_FACTOR if info.has_causal_vae else 1
    upcast = workload.scheduler == "published" and workload.model.startswith("sdxl")
    return GIB / 4 + MEGAPIXEL_BYTES * megapixels * (4 if upcast else _item_bytes(workload)) / 2


def _item_bytes(workload: Workload) -> int:
    return 4 if workload.dtype == "fp32" else 2
