"""The result file: one JSON document a run.

Within a format version, keys are only ever added, and each new one has a default.
"""

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from compilefast.bench.catalog import steps_text
from compilefast.bench.decoding import decode
from compilefast.bench.errors import BadInput
from compilefast.bench.files import MIB, read_text, write_atomically
from compilefast.bench.variants import asks_for_fp8

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 * MIB

OK = "ok"
PENDING = "pending"
SKIPPED = "skipped"
CRASHED = "crashed"
TIMED_OUT = "timed out"
OUT_OF_MEMORY = "out of memory"
SPOILED = "spoiled"
INACCURATE = "inaccurate"

STEADY = "steady"  # the same request again and again
SERVING = "serving"  # that, and requests whose size and LoRA change


@dataclass(frozen=True)
class Workload:
    """All that decides how much work an image is. Rows are compared only where this is equal."""

    model: str
    height: int
    width: int
    steps: int
    batch: int = 1
    dtype: str = "fp16"
    scheduler: str = "euler"
    tiny: bool = False
    weights: str = "random"
    checkpoint: str | None = None
    second_checkpoint: str | None = None
    kind: str = STEADY

    @property
    def label(self) -> str:
        """The model, with the settings that suites commonly vary, where those are not the defaults."""
        unusual = {
            f"batch {self.batch}": self.batch != 1,
            self.dtype: self.dtype == "bf16",
            self.scheduler: self.scheduler != "euler",
            self.kind: self.kind != STEADY,
        }
        return " ".join([self.model, *(setting for setting, is_set in unusual.items() if is_set)])

    def describe(self) -> str:
        size = f"{'tiny, ' if self.tiny else ''}{self.height}x{self.width}"
        sources = " and ".join(filter(None, [self.checkpoint, self.second_checkpoint]))
        weights = f"{self.weights} weights" + (f" from {sources}" if sources else "")
        steps = steps_text(self.model, self.steps)
        kind = ", serving" if self.kind == SERVING else ""
        return f"{size}, {steps}, batch {self.batch}, {self.dtype}, {self.scheduler}, {weights}{kind}"


@dataclass(frozen=True)
class Sample:
    """One timed pipeline call."""

    wall_ms: float
    denoise_ms: float
    unet_calls: int
    text_ms: float = 0.0
    vae_ms: float = 0.0
    seed: int = 0
    prompt: str = ""

    def __post_init__(self) -> None:
        if min(self.wall_ms, self.denoise_ms, self.unet_calls) <= 0:
            raise BadInput(f"a sample's wall_ms, denoise_ms and unet_calls must be positive: {self}")

    @property
    def step_ms(self) -> float:
        return self.denoise_ms / self.unet_calls


@dataclass(frozen=True)
class Errors:
    """Relative L2 errors of one component's output; None where that output was not finite."""

    against_fp32: float | None
    eager_against_fp32: float | None
    against_eager: float | None


@dataclass(frozen=True)
class Request:
    """What a serving workload asks for."""

    height: int
    width: int
    change: str = ""  # what is new in a timed request; `traffic` has the values
    lora: int | None = None  # its seed
    scale: float = 1.0  # given to `set_adapters`
    call_scale: float | None = None  # given to the call

    def describe(self) -> str:
        lora = "" if self.lora is None else f", LoRA {self.lora} at {self.scale:g}"
        call = "" if self.call_scale is None else f", call scale {self.call_scale:g}"
        return f"{self.height}x{self.width}{lora}{call}"


@dataclass(frozen=True)
class Timed:
    """One request's latency."""

    request: Request
    wall_ms: float
    setup_ms: float = 0.0  # loading and choosing its LoRA, which `wall_ms` leaves out
    finite: bool = True
    while_preparing: bool = False  # other workers may have been busy


@dataclass(frozen=True)
class Checked:
    """One request of the soak, against the eager twin."""

    request: Request
    reserved_bytes: int
    accuracy: dict[str, Errors]
    stale_accuracy: dict[str, Errors] = field(default_factory=dict)  # eager's, had it missed this switch
    fault: str = ""


@dataclass
class Serving:
    """What a serving row has beyond a steady one."""

    soak_requests: int = 0  # as planned; with 0 the variant gets only the stream
    stream: list[Timed] = field(default_factory=list)
    changes: list[Timed] = field(default_factory=list)
    lora_samples: list[Sample] = field(default_factory=list)  # interleaved with the row's samples
    soak: list[Checked] = field(default_factory=list)
    soak_fallbacks: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Breakdown:
    """One profiled image's GPU time, in ms by kind of kernel. No moment counts twice, so the parts add up."""

    step_ms: dict[str, float]
    decode_ms: dict[str, float]  # empty for a model with no VAE
    gemm_tflop_per_s: float  # this card's rate on one large product, in the row's narrowest precision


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
    vae_dtype: str | None = None
    scheduler_class: str | None = None
    first_image_s: dict[str, float] = field(default_factory=dict)  # by cache state: cold, warm or shared
    prepared_beside: int = 0  # the most other workers that were busy during its start-up
    group: int | None = None  # rows of one group were timed in interleaved rounds
    peak_memory_bytes: int | None = None
    denoise_flops: int | None = None
    accuracy: dict[str, Errors] = field(default_factory=dict)
    psnr_db: float | None = None
    rewrites: dict[str, int] = field(default_factory=dict)
    fallbacks: dict[str, int] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    serving: Serving | None = None
    breakdown: Breakdown | None = None

    @property
    def is_fp8(self) -> bool:
        return asks_for_fp8(self.definition.get("function"), self.definition.get("options"))

    @property
    def soak_requests(self) -> int:
        return self.serving.soak_requests if self.serving else 0

    @property
    def awaits_soak(self) -> bool:
        return self.serving is not None and len(self.serving.soak) < self.serving.soak_requests

    @property
    def key(self) -> tuple[Workload, str]:
        return self.workload, self.variant

    @property
    def failed(self) -> bool:
        return self.status not in (OK, PENDING, SKIPPED)


@dataclass(frozen=True)
class Environment:
    device: str
    cpu: str
    gpu: str | None = None
    driver: str | None = None
    cores: int | None = None
    commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)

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
    rounds: int = 0
    caches: str = "both"
    continuations: list[Continuation] = field(default_factory=list)


def write(run: Run, path: Path) -> None:
    write_atomically(path, json.dumps(asdict(run), indent=1, allow_nan=False) + "\n")


def read(path: str | os.PathLike[str]) -> Run:
    text = read_text(Path(path), "result file", MAX_FILE_BYTES)
    try:
        return _parse(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a result file that this version can read: {error}") from error


def _parse(document: Any) -> Run:
    version = document.get("format_version") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise BadInput(f"its format_version is {version!r}; valid versions: {FORMAT_VERSION}")
    run: Run = decode(Run, document, "run")
    for (workload, variant), count in Counter(row.key for row in run.rows).items():
        if count > 1:
            raise BadInput(f"it has {count} rows for {variant} on {workload.model} ({workload.describe()})")
    for row in run.rows:
        if row.status == OK and not row.samples:
            raise BadInput(f"the row for {row.variant} on {row.workload.model} is ok, but has no samples")
    return run
