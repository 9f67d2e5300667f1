"""One run's result file: it turns workers' answers into rows, and keeps the file up to date."""

import re
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from compilefast.bench import results, traffic
from compilefast.bench.results import (
    CHECKED,
    DISTURBED,
    INACCURATE,
    OK,
    REHEARSED,
    Row,
    Run,
    Serving,
    Timed,
    Workload,
)
from compilefast.bench.running import gate
from compilefast.bench.running.jobs import ENDURANCE_REFERENCES, MEASURED, REFERENCES, Job
from compilefast.bench.tolerances import CLOSE_PSNR_DB, UNRELATED_PSNR_DB, least_psnr_db
from compilefast.bench.variants import EAGER


class Ledger:
    def __init__(
        self, run: Run, path: Path, profile: bool = False, breakdown: bool = True, start_alone: bool = False
    ) -> None:
        self.run, self.path, self.start_alone = run, path, start_alone
        self.wants_profile, self.wants_breakdown = profile, breakdown and run.environment.device == "cuda"
        self.top_kernels: list[tuple[Row, Any]] = []
        # For its workers' logs and compile caches. It outlives an interrupted run, for `--resume`.
        # The name is short, as Triton's paths below it come near Windows' limit.
        name = f"compilefast-bench-{uuid.uuid5(uuid.NAMESPACE_OID, ascii(run.id)[1:-1]).hex[:12]}"
        self.folder = Path(tempfile.gettempdir(), name)
        self._answers: dict[tuple[Workload, str, str], Any] = {}  # by workload, command and variant

    def save(self) -> None:
        results.write(self.run, self.path)

    def label(self, row: Row) -> str:
        """A name for the row's files that is unique in the run."""
        index = next(index for index, other in enumerate(self.run.rows) if other is row)
        return re.sub(r"[^A-Za-z0-9]+", "-", f"{index + 1} {row.workload.model} {row.variant}")[:80]

    def file_beside(self, row: Row, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.stem[:40]}-{self.label(row)}{suffix}")

    def record(self, job: Job, command: str, answer: Any) -> None:
        """Take the answer to one of the commands that prepare a job."""
        row = job.rows[0]
        if command in ("check", "endurance", *REFERENCES):
            self._answers[job.workload, command, job.variant.name] = answer
        elif command == "build" and job.role in MEASURED:
            row.vae_dtype, row.scheduler_class = answer["vae_dtype"], answer["scheduler_class"]
        elif command == "start" and job.role in MEASURED:
            for state in self._cache_states(job):
                row.first_image_s.setdefault(state, answer["seconds"])
        if row.serving is not None:
            self._record_serving(job, row.serving, command, answer)
        if command not in ("load", "build"):
            self.save()

    def memory_cap(self, job: Job) -> float | None:
        """In bytes, for a timed variant under `--memory-limit`."""
        if not job.variant.memory_limit or job.role != "timed":
            return None
        return job.variant.memory_limit * self._answers[job.workload, "reference", EAGER]["peak_memory_bytes"]

    def judge(self, job: Job) -> None:
        """Measure a prepared job against the reference. One that fails the gate is timed all the same."""
        row, reference = job.rows[0], self._answers[job.workload, "reference", EAGER]
        check = self._answers.pop((job.workload, "check", row.variant))
        if row.is_rehearsal:
            return
        if cached := reference["sample"].cached_steps:
            row.add_note(f"in eager's first image the cache skips blocks at the steps {list(cached)}")
        row.denoise_flops = None if cached else reference["flops"]  # those are of whole steps
        row.accuracy = gate.errors_of(check["outputs"], reference["eager"], reference["fp32"])
        row.denoiser_calls, row.eager_denoiser_calls = check["denoiser_calls"], reference["denoiser_calls"]
        row.eager_psnr_db = gate.psnr_db(reference["images"], reference["fp32_images"])
        _lower_psnr(row, gate.psnr_db(check["images"], reference["images"]))
        if (least := least_psnr_db(row)) is not None and least < UNRELATED_PSNR_DB:
            row.add_note("rounding alone moves this model's image so far that its PSNR shows little")
        if check["activity"]:
            row.add_note(f"the accuracy check caused {_counts(check['activity'])}")
        if cap := self.memory_cap(job):
            row.add_note(f"its memory was capped at {cap / 2**30:.2f} GiB, {row.memory_limit:g}x eager's")
        if row.workload.weights == "trained" and check["images"].shape == reference["images"].shape:
            sheet = np.vstack([np.hstack(list(side["images"])) for side in (reference, check)])
            pixels = (np.nan_to_num(sheet) * 255).round().astype(np.uint8)
            PIL.Image.fromarray(pixels).save(self.file_beside(row, ".png"))

    def add_sample(self, job: Job, answer: dict[str, Any]) -> None:
        row = job.rows[0]
        row.samples.append(answer["sample"])
        if row.serving is not None and "lora_sample" in answer:
            row.serving.lora_samples.append(answer["lora_sample"])
        if answer["peak_memory_bytes"] is not None:
            row.peak_memory_bytes = max(row.peak_memory_bytes or 0, answer["peak_memory_bytes"])
        row.rewrites, row.fallbacks = answer["rewrites"], answer["fallbacks"]
        row.exchanges = answer.get("exchanges", {})
        for note in answer["explained"]:
            row.add_note(note)
        if answer["short_of_memory"]:
            row.add_note("the allocator ran short of memory during timing, which costs time")
        this_round = f"round {len(row.samples)}"
        peers = [other for other in self.run.rows if other.workload == row.workload and not other.lossy]
        skips = {
            each.cached_steps
            for other in peers
            for each in other.samples
            if each.seed == answer["sample"].seed
        }
        for other in peers if len(skips) > 1 else ():
            other.add_note(
                f"in {this_round} the variants skipped different blocks, so their times do not compare"
            )
        if not row.is_rehearsal and (fault := self._fault_of_timed_image(job, answer)):
            row.status, row.cause = INACCURATE, f"the image of {this_round} {fault}"
        elif answer["activity"]:
            row.status, row.cause = DISTURBED, f"{_counts(answer['activity'])} during {this_round}"
        elif len(row.samples) >= self.run.rounds:
            if row.is_fp8 and not any(name.startswith("fp8") for name in row.rewrites):
                row.add_note("no layer of this model ran in FP8")
            row.status, row.cause = self._verdict(row)
        self.save()

    def _verdict(self, row: Row) -> tuple[str, str]:
        if row.is_rehearsal:
            return REHEARSED, f"one of {row.ranks} ranks ran alone, so its image is not judged"
        if cause := gate.why_failed(row):
            return INACCURATE, cause
        if row.shares_device:
            device = "GPU" if self.run.environment.gpu else "CPU"
            return CHECKED, f"its {row.ranks} ranks shared a {device}, which proves results and never speed"
        return OK, ""

    def _fault_of_timed_image(self, job: Job, answer: dict[str, Any]) -> str | None:
        """Eager has made only the first round's image. The others get the checks that need no reference."""
        row, reference = job.rows[0], self._answers[job.workload, "reference", EAGER]
        images, eager, sample = answer["images"], reference["images"], answer["sample"]
        if not answer["finite"]:
            return "is not finite"
        if images.shape != eager.shape:
            return f"has the shape {images.shape}, and eager's {eager.shape}"
        # Rounding to 8 bits must not hide how near the check's image came.
        if len(row.samples) == 1 and (psnr := gate.psnr_db(images, eager)) < CLOSE_PSNR_DB:
            _lower_psnr(row, psnr)
        if row.lossy:
            return None
        if sample.unet_calls != (steps := reference["sample"].unet_calls):
            return f"took {sample.unet_calls} denoising steps, and eager's {steps}; --lossy allows that"
        if len(row.samples) == 1 and sample.cached_steps != (cached := reference["sample"].cached_steps):
            return f"skipped blocks at the steps {list(sample.cached_steps)}, and eager's at {list(cached)}"
        if gate.has_blank(images) and not gate.has_blank(eager):
            return "is blank"
        return "repeats an earlier one, from another seed" if answer["is_repeat"] else None

    def _record_serving(self, job: Job, serving: Serving, command: str, answer: Any) -> None:
        if command == "start" and job.role == "timed":
            first = traffic.stream(job.workload)[0]
            serving.stream = [Timed(first, 1000 * answer["seconds"], while_preparing=True)]
        elif command in ("open_stream", "stream"):
            serving.stream += [replace(each, while_preparing=command != "stream") for each in answer["timed"]]
        elif command == "changes":
            serving.changes = answer
        references: list[Any] = [
            self._answers.get((job.workload, name, EAGER)) for name in ENDURANCE_REFERENCES
        ]
        for row in job.rows if all(references) else ():
            own = self._answers.pop((job.workload, "endurance", row.variant), None)
            if own and row.serving:
                row.serving.soak = gate.endurance_checks(job.workload, own, *references)
                row.serving.soak_fallbacks = own["fallbacks"]
                if own["short_of_memory"]:
                    row.add_note("the allocator ran short in the endurance test, which can hide growth")

    def _cache_states(self, job: Job) -> tuple[str, ...]:
        if self.run.caches != "both":
            return (self.run.caches,)
        if job.variant.startup == "none":  # it keeps no caches, so one process speaks for both
            return "cold", "warm"
        return ("cold",) if job.role == "cold" else ("warm",)


def _lower_psnr(row: Row, psnr_db: float) -> None:
    row.psnr_db = psnr_db if row.psnr_db is None else min(row.psnr_db, psnr_db)


def _counts(activity: dict[str, int]) -> str:
    return " and ".join(f"{name} ({count})" for name, count in activity.items())
