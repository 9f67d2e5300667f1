"""The main loop: prepare workers side by side, then time them one at a time."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from compilefast.bench.results import OK, OUT_OF_MEMORY, PENDING
from compilefast.bench.running import caches, process
from compilefast.bench.running.jobs import (
    GIB,
    MAX_QUICK_STARTS,
    TWINS,
    Job,
    is_awaiting_its_group,
    memory_limit,
    memory_needed,
    next_to_admit,
)
from compilefast.bench.running.ledger import Ledger, add_note
from compilefast.bench.running.parts import Limits, Part
from compilefast.bench.running.timeline import Timeline
from compilefast.bench.variants import FUSED, FUSED_FP8

MAX_WORKERS = 40  # each takes a GiB of the host's memory, whose limit a container may not show
BREAKDOWN_TIMEOUT_S = 20  # for the profiler; time for the image is added


@dataclass
class Runner:
    jobs: list[Job]
    parts: list[Part]
    timeline: Timeline
    limits: Limits

    def run(self) -> None:
        try:
            while self.jobs:
                self._admit()
                self._ask_idle_workers()
                if self._busy():
                    self._collect_replies()
                else:
                    self._time_admitted()
        finally:
            self._end(self.jobs)

    def _busy(self) -> list[Job]:
        return [job for job in self.jobs if job.busy]

    def _admit(self) -> None:
        stop_after_s = self.limits.stop_after_s
        if stop_after_s is not None and self.timeline.elapsed_s > stop_after_s:
            begun = {job.group for job in self.jobs if job.admitted and job.goes_ahead}
            self._end([job for job in self.jobs if not job.admitted and job.group not in begun])
        while batch := next_to_admit(self.jobs, self.limits.memory_bytes):
            for job in batch:
                job.admitted = True
            admitted = [job for job in self.jobs if job.admitted]
            for job in admitted:
                job.had_company |= len(admitted) > 1
            planned = memory_needed(admitted) / GIB
            name = batch[0].name + (f" and {len(batch) - 1} more" if len(batch) > 1 else "")
            self.timeline.say(f"{name}: starting; {planned:.0f} GiB planned")

    def _ask_idle_workers(self) -> None:
        for job in self.jobs:
            may_go = job.admitted and job.next_command and not job.busy and not self._must_take_turns(job)
            if may_go and len(self._busy()) < self.limits.jobs:
                self._ask(job)
        # Spare cores import torch for later jobs, which takes seconds and no GPU memory.
        if any(job.admitted for job in self._busy()):
            for job in self.jobs:
                if job.worker is None and self._has_spare_cores() and _host_has_room(self.jobs):
                    self._ask(job)
        busy = self._busy()
        for job in busy:
            if job.next_command == "start":
                job.rows[0].prepared_beside = max(job.rows[0].prepared_beside, len(busy) - 1)

    def _has_spare_cores(self) -> bool:
        return len(self._busy()) < 0.75 * self.limits.jobs

    def _must_take_turns(self, job: Job) -> bool:
        def is_quick_start(other: Job) -> bool:
            quick = other.role in ("cold", "timed") and other.variant.startup != "minutes"
            return quick and other.next_command in ("start", "check")

        if self._ledger(job).run.caches == "shared" or not is_quick_start(job):
            return False
        return sum(map(is_quick_start, self._busy())) >= MAX_QUICK_STARTS

    def _ask(self, job: Job) -> None:
        if job.worker is not None:
            arguments = {"memory_limit": memory_limit(job)} if job.next_command == "build" else {}
            job.worker.ask(str(job.next_command), **arguments)
            return
        run = self._ledger(job).run
        variables = caches.variables_for(job, self._cache_folder(job), run.caches)
        # A serving run's only slow compile gets every core, as it would on a server.
        has_cores_to_itself = (
            job.serves and sum(other.variant.startup == "minutes" for other in self.jobs) < 2
        )
        if (
            self.limits.jobs > 1
            and not has_cores_to_itself
            and "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ
        ):
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, (run.environment.cores or 1) // 4))
        job.worker = process.Worker(self._log(job), variables, self.limits.timeout_s)
        job.worker.ask(
            "load",
            workload=job.workload,
            variant=job.variant,
            device=run.environment.device,
            prompts=self.parts[job.part].prompts,
            soak_requests=max(row.soak_requests for row in job.rows),
        )

    def _collect_replies(self) -> None:
        busy = self._busy()
        process.wait_for_any(job.worker for job in busy if job.worker)
        for job in busy:
            if job.worker is not None and (reply := job.worker.reply()) is not None:
                status, answer = reply
                if status == OK:
                    self._advance(job, answer, time.monotonic() - job.worker.asked_at)
                else:
                    self._fail(job, status, answer)
        self.timeline.say_if_quiet("working on " + ", ".join(job.name for job in self._busy()))

    def _advance(self, job: Job, answer: Any, seconds: float) -> None:
        command = str(job.next_command)
        job.commands_done += 1
        self._ledger(job).record(job, command, answer)
        if job.next_command is None and job.role in ("cold", "timed"):
            for other in self.jobs:
                if other.role == "timed" and other.rows[0] is job.rows[0]:
                    other.resident_bytes = answer["resident_bytes"]
        if command == "start":
            held = f", holds {answer['resident_bytes'] / GIB:.1f} GiB" if answer["resident_bytes"] else ""
            self.timeline.say(f"{job.name}: first image in {answer['seconds']:.1f} s{held}")
        elif command == "reference":
            self.timeline.say(f"{job.name}: made in {seconds:.1f} s")
        elif command not in ("load", "build", "check"):
            self._say_done(job, command, seconds)
        if job.next_command is None and job.role != "timed":
            self._end([job])
            if job.role == "cold":
                caches.mark_filled(self._cache_folder(job))

    def _time_admitted(self) -> None:
        """Nothing else is at work now."""
        admitted = [job for job in self.jobs if job.admitted]
        ready = [job for job in admitted if not is_awaiting_its_group(job, self.jobs)]
        if not ready:
            # What went ahead is in the way of a second try, or its group does not fit beside it after all.
            ready = [job for job in admitted if self._ledger(job).has_reference(job)]
        if not ready:
            self._end(admitted)
            self.jobs += [job.again(alone=False) for job in admitted]
        # Of a run that is cut off, the first suite's first rows are then the ones that have finished.
        for key in sorted(dict.fromkeys(job.group for job in ready), key=lambda key: key[0]):
            if group := [job for job in ready if job.group == key and self._serve(job)]:
                self._time(group)

    def _time(self, group: list[Job]) -> None:
        """A workload's variants take turns, so that drift falls on all alike."""
        ledger, label = self._ledger(group[0]), group[0].workload.label
        number = 1 + max(row.group or 0 for row in ledger.run.rows)
        for job in group:
            ledger.judge(job)
            job.rows[0].group = number
        self.timeline.say(f"{label}: timing {len(group)} variants, {ledger.run.rounds} rounds")
        for round_index in range(ledger.run.rounds):
            first = round_index % len(group)
            for job in group[first:] + group[:first]:
                self._measure(job, round_index)
            self.timeline.say_if_quiet(f"{label}: round {round_index + 1} done")
        for job in group:
            self._finish(job)
        self._end(group)

    def _serve(self, job: Job) -> bool:
        """Whether the job came through the commands that need a quiet machine."""
        for command in job.commands_alone:
            if job.worker is None:
                break
            status, answer = job.worker.call(command)
            if status == OK:
                self._ledger(job).record(job, command, answer)
                self._say_done(job, command, time.monotonic() - job.worker.asked_at)
            else:
                self._fail(job, status, answer)
        return job.worker is not None

    def _say_done(self, job: Job, command: str, seconds: float) -> None:
        self.timeline.say(f"{job.name}: {command.replace('_', ' ')} took {seconds:.1f} s")

    def _measure(self, job: Job, round_index: int) -> None:
        row = job.rows[0]
        if job.worker is None or row.status != PENDING or len(row.samples) > round_index:
            return
        status, answer = job.worker.call("measure", round_index=round_index)
        if status == OK:
            self._ledger(job).add_sample(row, answer)
        else:
            self._fail(job, status, answer)

    def _finish(self, job: Job) -> None:
        if job.worker is None:
            return
        row = job.rows[0]
        self.timeline.say(f"{job.name}: {row.samples[-1].wall_ms:.0f} ms, {row.status} {row.cause}".strip())
        part = self.parts[job.part]
        if part.profile:
            trace = part.ledger.file_beside(row, ".trace.json")
            if (kernels := self._extra(job, "profile", "profiling", trace=str(trace.resolve()))) is not None:
                part.top_kernels.append((row, kernels))
                self.timeline.say(f"{job.name}: wrote {trace}")
        on_gpu = part.ledger.run.environment.device == "cuda"
        if (
            job.worker
            and on_gpu
            and row.status == OK
            and row.variant in (FUSED, FUSED_FP8)
            and not job.serves
        ):
            job.worker.timeout_s = BREAKDOWN_TIMEOUT_S + 4 * row.samples[-1].wall_ms / 1000
            row.breakdown = self._extra(job, "breakdown", "the breakdown by kernel")
            part.ledger.save()

    def _extra(self, job: Job, command: str, what: str, **arguments: Any) -> Any:
        """The answer to a command that comes after the timing, and so cannot fail the row; or None."""
        assert job.worker is not None
        status, answer = job.worker.call(command, **arguments)
        if status == OK:
            self._say_done(job, command, time.monotonic() - job.worker.asked_at)
            return answer
        self._end([job])  # it may still be at work
        self.timeline.say(f"{job.name}: {what} failed: {answer} (log: {self._log(job)})")
        add_note(job.rows[0], f"{what} failed: {answer}")
        self._ledger(job).save()
        return None

    def _fail(self, job: Job, status: str, cause: str) -> None:
        self._end([job])
        if status == OUT_OF_MEMORY and job.had_company:
            self.timeline.say(f"{job.name}: out of memory beside others; it will be tried alone")
            if job.role == "timed":
                add_note(job.rows[0], "timed alone, after it ran out of memory beside other workers")
            self.jobs.append(job.again(alone=True))
            return
        self.timeline.say(f"{job.name}: {status}: {cause} (log: {self._log(job)})")
        whose = {"reference": "the fp32 reference: ", **{role: f"the {role}: " for role in TWINS}}
        self._ledger(job).fail(job.rows, status, whose.get(job.role, "") + cause)
        self._end([other for other in self.jobs if all(row.status != PENDING for row in other.rows)])

    def _end(self, jobs: list[Job]) -> None:
        self.jobs = [job for job in self.jobs if job not in jobs]
        process.stop([job.worker for job in jobs if job.worker is not None])
        for job in jobs:
            job.worker = None

    def _ledger(self, job: Job) -> Ledger:
        return self.parts[job.part].ledger

    def _cache_folder(self, job: Job) -> Path:
        return self.parts[job.part].folder / self._ledger(job).label(job.rows[0])

    def _log(self, job: Job) -> Path:
        return Path(f"{self._cache_folder(job)}.{job.role.replace(' ', '-')}.log")


def _host_has_room(jobs: list[Job]) -> bool:
    memory = psutil.virtual_memory()
    workers = sum(job.worker is not None for job in jobs)
    return workers < MAX_WORKERS and bool(memory.available > memory.total / 2)
