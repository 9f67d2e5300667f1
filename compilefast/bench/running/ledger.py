"""Turns workers' answers into rows, and keeps the result file up to date."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from compilefast.bench import results, traffic
from compilefast.bench.results import INACCURATE, OK, PENDING, SPOILED, Row, Run, Serving, Timed, Workload
from compilefast.bench.running import accuracy, soak
from compilefast.bench.running.jobs import Job


class Ledger:
    def __init__(self, run: Run, path: Path) -> None:
        self.run = run
        self.path = path
        self._references: dict[Workload, dict[str, Any]] = {}
        self._checks: dict[Job, dict[str, Any]] = {}
        self._twins: dict[tuple[Workload, str], dict[str, Any]] = {}
        self._soaks: dict[Job, dict[str, Any]] = {}

    def save(self) -> None:
        results.write(self.run, self.path)

    def label(self, row: Row) -> str:
        """A name for the row's files that is unique in the run."""
        index = next(index for index, other in enumerate(self.run.rows) if other is row)
        return re.sub(r"[^A-Za-z0-9]+", "-", f"{index + 1} {row.workload.model} {row.variant}")[:80]

    def file_beside(self, row: Row, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.stem}-{self.label(row)}{suffix}")

    def record(self, job: Job, command: str, answer: Any) -> None:
        """Take the answer to one of the commands that prepare a job."""
        row = job.rows[0]
        if command == "reference":
            self._references[job.workload] = answer
        elif command == "check":
            self._checks[job] = answer
        elif command == "build" and job.role in ("cold", "timed"):
            row.vae_dtype, row.scheduler_class = answer["vae_dtype"], answer["scheduler_class"]
        elif command == "start" and job.role != "soak":
            for state in self._cache_states(job):
                row.first_image_s.setdefault(state, answer["seconds"])
            self.save()
        if row.serving is not None:
            self._record_serving(job, row.serving, command, answer)

    def has_reference(self, job: Job) -> bool:
        return job.workload in self._references

    def judge(self, job: Job) -> None:
        """Apply the accuracy gate to a prepared job. One that fails it is timed all the same."""
        row, check, reference = job.rows[0], self._checks.pop(job), self._references[job.workload]
        row.denoise_flops = reference["flops"]
        row.accuracy = accuracy.errors_of(check["outputs"], reference["eager"], reference["fp32"])
        if check["activity"]:
            add_note(row, f"the accuracy check caused {_counts(check['activity'])}")
        if check["images"] is not None:
            row.psnr_db = accuracy.psnr_db(check["images"], reference["images"])
            accuracy.save_beside_eager(check["images"], reference["images"], self.file_beside(row, ".png"))

    def add_sample(self, row: Row, answer: dict[str, Any]) -> None:
        row.samples.append(answer["sample"])
        if row.serving is not None and "lora_sample" in answer:
            row.serving.lora_samples.append(answer["lora_sample"])
        if answer["peak_memory_bytes"] is not None:
            row.peak_memory_bytes = max(row.peak_memory_bytes or 0, answer["peak_memory_bytes"])
        row.rewrites, row.fallbacks = answer["rewrites"], answer["fallbacks"]
        if answer["short_of_memory"]:
            add_note(row, "the allocator ran short of memory during timing, which costs time")
        if not answer["finite"]:
            row.status, row.cause = INACCURATE, f"the image of round {len(row.samples)} is not finite"
        elif answer["activity"]:
            row.status, row.cause = SPOILED, f"{_counts(answer['activity'])} during round {len(row.samples)}"
        elif len(row.samples) >= self.run.rounds:
            if row.is_fp8 and not any(name.startswith("fp8") for name in row.rewrites):
                add_note(row, "no layer of this model ran in FP8")
            cause = accuracy.why_inaccurate(row.accuracy, row.is_fp8) or (
                soak.why_wrong(row.serving) if row.serving else None
            )
            row.status, row.cause = (INACCURATE, cause) if cause else (OK, "")
        self.save()

    def fail(self, rows: list[Row], status: str, cause: str) -> None:
        for row in rows:
            if row.status == PENDING:
                row.status, row.cause = status, cause
        self.save()

    def _record_serving(self, job: Job, serving: Serving, command: str, answer: Any) -> None:
        if command == "start" and job.role == "timed":
            first = traffic.stream(job.workload)[0]
            serving.stream = [Timed(first, 1000 * answer["seconds"], while_preparing=True)]
        elif command in ("open_stream", "stream"):
            serving.stream += [
                replace(timed, while_preparing=command != "stream") for timed in answer["timed"]
            ]
        elif command == "changes":
            serving.changes = answer
        elif command == "soak":
            self._soaks[job] = answer
        elif command in ("eager_twin", "fp32_twin"):
            self._twins[job.workload, command] = answer
        self._judge_soaks()
        self.save()

    def _judge_soaks(self) -> None:
        """Those whose twins have finished too."""
        for job in list(self._soaks):
            row = job.rows[0]
            eager, fp32 = (self._twins.get((job.workload, name)) for name in ("eager_twin", "fp32_twin"))
            if row.serving is None or eager is None or fp32 is None:
                continue
            answer = self._soaks.pop(job)
            row.serving.soak = soak.checks_of(job.workload, answer, eager, fp32)
            row.serving.soak_fallbacks = answer["fallbacks"]
            if answer["short_of_memory"]:
                add_note(row, "the allocator ran short of memory during the soak, which can hide growth")

    def _cache_states(self, job: Job) -> tuple[str, ...]:
        if self.run.caches != "both":
            return (self.run.caches,)
        if job.variant.startup == "none":  # it keeps no caches, so one process speaks for both
            return "cold", "warm"
        return ("cold",) if job.role == "cold" else ("warm",)


def add_note(row: Row, note: str) -> None:
    if note not in row.notes:
        row.notes.append(note)


def _counts(activity: dict[str, int]) -> str:
    return " and ".join(f"{name} ({count})" for name, count in activity.items())
