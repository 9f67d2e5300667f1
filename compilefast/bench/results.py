"""The result file: one JSON document a run.

Within a format version, keys are only ever added, and each new one has a default.
"""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from compilefast.bench.errors import BadInput
from compilefast.bench.files import MIB, read_text, write_atomically
from compilefast.bench.models.catalog import TRANSFORMERS, steps_text, usual
from compilefast.bench.variants import asks_for_fp8

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 * MIB

OK = "ok"
CHECKED = "checked"  # it passed the gate, but its ranks shared a device, so it has no speed
REHEARSED = "rehearsed"  # one rank's share was timed alone, so it has no image to judge
PASSED = (OK, CHECKED, REHEARSED)
PENDING = "pending"
SKIPPED = "skipped"
CRASHED = "crashed"
TIMED_OUT = "timed out"
OUT_OF_MEMORY = "out of memory"
CANNOT_RUN = "cannot run"  # through no fault of the variant's, as when the model does not load
DISTURBED = "disturbed"
INACCURATE = "inaccurate"
_FORMER_STATUSES = {"spoiled": DISTURBED}

AT_COMMIT = "measured at commit "  # begins the note of a row that is not from its file's first commit

STEADY = "steady"  # the same request again and again
SERVING = "serving"  # that, and requests whose size and LoRA change

# Far beyond any measurement, and such that no figure that is derived from them overflows.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Size = Annotated[int, msgspec.Meta(ge=1, le=10**6)]
Duration = Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]
Figure = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e100)]


@dataclass(frozen=True)
class Workload:
    """All that decides how much work an image is. Rows are compared only where this is equal."""

    model: str
    height: Size
    width: Size
    steps: Size
    batch: Size = 1
    dtype: str = "fp16"
    scheduler: str = "euler"
    tiny: bool = False
    weights: str = "random"
    checkpoint: str | None = None
    second_checkpoint: str | None = None
    kind: str = STEADY
    setup: str | None = None  # what is done to the pipeline before any variant

    @property
    def checkpoints(self) -> tuple[str | None, str | None]:
        return self.checkpoint, self.second_checkpoint

    @property
    def label(self) -> str:
        """The model, with the settings that suites commonly vary, where those are not the defaults."""
        dtype, scheduler = usual(self.model)
        unusual = {
            f"batch {self.batch}": self.batch != 1,
            self.dtype: self.dtype not in (dtype, "fp32"),
            self.scheduler: self.scheduler != scheduler,
            self.kind: self.kind != STEADY,
            str(self.setup): self.setup is not None,
        }
        return " ".join([self.model, *(setting for setting, is_set in unusual.items() if is_set)])

    def describe(self) -> str:
        size = f"{'tiny, ' if self.tiny else ''}{self.height}x{self.width}"
        sources = " and ".join(filter(None, self.checkpoints))
        weights = f"{self.weights} weights" + (f" from {sources}" if sources else "")
        weights += ", prompt embeddings given" if self.model in TRANSFORMERS else ""
        steps = steps_text(self.model, self.steps)
        kind = ", serving" if self.kind == SERVING else ""
        setup = f", {self.setup}" if self.setup else ""
        return f"{size}, {steps}, batch {self.batch}, {self.dtype}, {self.scheduler}, {weights}{kind}{setup}"


@dataclass(frozen=True)
class Sample:
    """One timed pipeline call."""

    wall_ms: Duration
    denoise_ms: Duration
    unet_calls: Size  # the scheduler's steps, whatever the denoiser is
    text_ms: Amount = 0.0
    vae_ms: Amount = 0.0
    seed: Count = 0
    prompt: str = ""
    cached_steps: tuple[Count, ...] = ()  # those in which diffusers' first-block cache skipped blocks
    first_step_ms: Amount = 0.0  # of `denoise_ms`; 0 where it was not measured

    @property
    def step_ms(self) -> float:
        return self.denoise_ms / self.unet_calls

    @property
    def later_step_ms(self) -> float:
        """Without the first, in which an offloaded model comes to the GPU."""
        is_known = 0 < self.first_step_ms < self.denoise_ms and self.unet_calls > 1
        return (self.denoise_ms - self.first_step_ms) / (self.unet_calls - 1) if is_known else self.step_ms


@dataclass(frozen=True)
class Errors:
    """Relative L2 errors of one component's output; None where that output was not finite."""

    against_fp32: Amount | None
    eager_against_fp32: Amount | None
    against_eager: Amount | None


@dataclass(frozen=True)
class Request:
    """What a serving workload asks for."""

    height: Size
    width: Size
    change: str = ""  # what is new in a timed request; `traffic` has the values
    lora: Count | None = None  # its seed
    scale: Figure = 1.0  # given to `set_adapters`
    call_scale: Figure | None = None  # given to the call
    tokens: Size | None = None  # of a transformer's prompt, where they are not its usual number
    adapter_scale: Figure = 1.0  # of the model's ControlNet or IP-Adapter

    def describe(self) -> str:
        lora = "" if self.lora is None else f", LoRA {self.lora} at {self.scale:g}"
        call = "" if self.call_scale is None else f", call scale {self.call_scale:g}"
        tokens = "" if self.tokens is None else f", {self.tokens} tokens"
        adapter = "" if self.adapter_scale == 1 else f", adapter at {self.adapter_scale:g}"
        return f"{self.height}x{self.width}{tokens}{lora}{call}{adapter}"


@dataclass(frozen=True)
class Timed:
    """One request's latency."""

    request: Request
    wall_ms: Duration
    setup_ms: Amount = 0.0  # loading and choosing its LoRA, which `wall_ms` leaves out
    finite: bool = True
    while_preparing: bool = False  # other workers may have been busy
    recordings: Count | None = None  # compilefast's, and torch.compile's compiles


@dataclass(frozen=True)
class Checked:
    """One request of the endurance test, against eager."""

    request: Request
    reserved_bytes: Count
    accuracy: dict[str, Errors]
    stale_accuracy: dict[str, Errors] = field(default_factory=dict)  # eager's, had it missed this switch
    fault: str = ""


@dataclass
class Serving:
    """What a serving row has beyond a steady one. The keys with `soak` hold its endurance test."""

    soak_requests: Count = 0  # as planned
    stream: list[Timed] = field(default_factory=list)
    changes: list[Timed] = field(default_factory=list)
    lora_samples: list[Sample] = field(default_factory=list)  # interleaved with the row's samples
    soak: list[Checked] = field(default_factory=list)
    soak_fallbacks: dict[str, Count] = field(default_factory=dict)
    has_changes: bool = False  # whether `changes` are planned; with an endurance test they always are


@dataclass(frozen=True)
class Breakdown:
    """One profiled image's GPU time, in ms by kind of kernel. No moment counts twice, so the parts add up."""

    step_ms: dict[str, Amount]
    decode_ms: dict[str, Amount]  # empty for a model with no VAE
    gemm_tflop_per_s: Amount  # this card's rate on one large product, in the row's narrowest precision


@dataclass(frozen=True)
class Exchanges:
    """What rank 0 sends for one component that is split."""

    split: str
    calls: Count  # in one image
    count: Count  # in one call
    bytes_out: Count  # in one call


@dataclass
class Row:
    """One workload under one variant."""

    workload: Workload
    variant: str
    status: str = PENDING
    cause: str = ""
    definition: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    weights_note: str = ""
    weights_digest: str = ""  # tells apart checkpoints on this disk that have one name
    vae_dtype: str | None = None
    scheduler_class: str | None = None
    first_image_s: dict[str, Amount] = field(default_factory=dict)  # by cache state: cold, warm or shared
    prepared_beside: Count = 0  # the most other workers that were busy during its start-up
    group: Count | None = None  # rows of one group were timed in interleaved rounds
    peak_memory_bytes: Count | None = None
    memory_limit: Amount | None = None  # its cap, as a multiple of eager's peak
    denoise_flops: Amount | None = None
    accuracy: dict[str, Errors] = field(default_factory=dict)
    lossy: bool = False  # declared by its user, so the gate holds its image to no limit
    psnr_db: Figure | None = None  # of the finished image, against eager's
    eager_psnr_db: Figure | None = None  # of eager's finished image, against the one in fp32
    denoiser_calls: Count | None = None  # for one image; one that repeats an earlier output does not count
    eager_denoiser_calls: Count | None = None
    rewrites: dict[str, Count] = field(default_factory=dict)
    fallbacks: dict[str, Count] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    serving: Serving | None = None
    breakdown: Breakdown | None = None
    ranks: Size = 1  # the row's figures are rank 0's
    is_rehearsal: bool = False
    shares_device: bool = False  # there were more ranks than GPUs
    exchanges: dict[str, Exchanges] = field(default_factory=dict)

    @property
    def is_fp8(self) -> bool:
        return asks_for_fp8(self.definition.get("function"), self.definition.get("options"))

    @property
    def changes_the_image(self) -> bool:
        return self.lossy or self.is_fp8

    @property
    def endurance_requests(self) -> int:
        return self.serving.soak_requests if self.serving else 0

    @property
    def takes_changes(self) -> bool:
        return self.serving is not None and (self.serving.has_changes or self.serving.soak_requests > 0)

    @property
    def key(self) -> tuple[Workload, str]:
        return self.workload, self.variant

    @property
    def failed(self) -> bool:
        return self.status not in (*PASSED, PENDING, SKIPPED)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


@dataclass(frozen=True)
class Environment:
    device: str
    cpu: str
    gpu: str | None = None
    driver: str | None = None
    cores: Count | None = None
    commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    gpus: Size = 1  # how many of them there were; on the CPU, 1

    @property
    def hardware(self) -> str:
        """What the times were measured on."""
        return self.gpu or self.cpu


@dataclass(frozen=True)
class Continuation:
    """A later command that measured rows of the same file."""

    command: str
    started: str
    environment: Environment


@dataclass
class Run:
    format_version: int
    environment: Environment
    rows: list[Row]
    id: str = ""
    started: str = ""
    command: str = ""
    suite: str | None = None
    rounds: Count = 0
    caches: str = "both"
    prompts: list[str] = field(default_factory=list)
    continuations: list[Continuation] = field(default_factory=list)


def write(run: Run, path: Path) -> None:
    write_atomically(path, json.dumps(msgspec.to_builtins(run), indent=1) + "\n")


def read(path: str | os.PathLike[str]) -> Run:
    text = read_text(Path(path), "result file", MAX_FILE_BYTES)
    try:
        return _parse(json.loads(text))
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"{path} is not a result file that this version can read: {error}") from error


def _parse(document: Any) -> Run:
    version = document.get("format_version") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise BadInput(f"its format_version is {version!r:.40}; valid versions: {FORMAT_VERSION}")
    run = msgspec.convert(document, Run)
    for (workload, variant), count in Counter(row.key for row in run.rows).items():
        if count > 1:
            raise BadInput(f"it has {count} rows for {variant} on {workload.model} ({workload.describe()})")
    for row in run.rows:
        row.status = _FORMER_STATUSES.get(row.status, row.status)
        if row.status in PASSED and not row.samples:
            which = f"the row for {row.variant} on {row.workload.model}"
            raise BadInput(f"{which} is {row.status}, but has no samples")
    return run
