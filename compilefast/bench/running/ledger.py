"""Turns workers' answers into rows, and keeps the result file up to date."""

import re
from pathlib import Path
from typing import Any

from compilefast.bench import results
from compilefast.bench.results import INACCURATE, OK, PENDING, SPOILED, Row, Run, Workload
from compilefast.bench.running import accuracy
from compilefast.bench.running.jobs import Job


class Ledger:
    def __init__(self, run: Run, path: Path) -> None:
        self.run = run
        self.path = path
        self._references: dict[Workload, dict[str, Any]] = {}
        self._checks: dict[Job, dict[str, Any]] = {}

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
        elif command == "build" and job.role != "reference":
            row.vae_dtype, row.scheduler_class = answer["vae_dtype"], answer["scheduler_class"]
        elif command == "start":
            for state in self._cache_states(job):
                row.first_image_s.setdefault(state, answer["seconds"])
            self.save()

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
        row.peak_memory_bytes = max(row.peak_memory_bytes or 0, answer["peak_memory_bytes"])
        row.rewrites, row.fallbacks = answer["rewrites"], answer["fallbacks"]
        if answer["short_of_memory"]:
            add_note(row, "the allocator ran short of memory during timing, which costs time")
        if not answer["finite"]:
            row.status, row.cause = INACCURATE, f"the image of round {len(row.samples)} is not finite"
        elif answer["activity"]:
            row.status, row.cause = SPOILED, f"{_counts(answer['activity'])} during round {len(row.samples)}"
        elif len(row.samples) >= self.run.rounds:
            cause = accuracy.why_inaccurate(row.accuracy)
            row.status, row.cause = (INACCURATE, cause) if cause else (OK, "")
        self.save()

    def fail(self, rows: list[Row], status: str, cause: str) -> None:
        for row in rows:
            if row.status == PENDING:
                row.status, row.cause = status, cause
        self.save()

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
