"""The main loop: prepare workers side by side, then time them one at a time."""

import os
import shutil
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from compilefast.bench.files import say
from compilefast.bench.reading.render import one_line
from compilefast.bench.results import CANNOT_RUN, OK, OUT_OF_MEMORY, PENDING, Row
from compilefast.bench.running import admission, process
from compilefast.bench.running.admission import GIB
from compilefast.bench.running.jobs import MEASURED, REFERENCES, Job
from compilefast.bench.variants import FUSED, FUSED_FP8, FUSED_PORTABLE

MAX_WORKERS = 40  # each takes a GiB of the host's memory, whose limit a container may not show
BREAKDOWN_TIMEOUT_S = 20  # for the profiler; time for the image is added
QUIET_S = 30


@dataclass
class Runner:
    jobs: list[Job]
    rows: list[Row]
    max_busy: int
    memory_bytes: float
    timeout_s: float  # for each command to a worker
    stop_after_s: float | None
    _begun: float = field(default_factory=lambda: time.monotonic())
    _last_said_s: float = 0.0

    def run(self) -> None:
        try:
            while self.jobs:
                self._drop_what_is_too_late()
                self._admit_what_fits()
                self._give_commands()
                if (busy := self._busy()) and not self._are_worth_pausing(busy):
                    self._collect_replies()
                else:
                    with process.paused([job.worker for job in busy if job.worker]):
                        self._time_the_prepared()
        finally:
            self._end(self.jobs)

    def _drop_what_is_too_late(self) -> None:
        """A job that has begun goes on, and so does whatever a timed one still needs for its row."""
        if self.stop_after_s is not None and time.monotonic() - self._begun > self.stop_after_s:
            begun = {id(job.rows[0]) for job in self.jobs if job.role == "timed" and job.has_begun}
            self._end([job for job in self.jobs if not job.has_begun and begun.isdisjoint(map(id, job.rows))])

    def _admit_what_fits(self) -> None:
        while batch := admission.next_to_admit(self.jobs, self.memory_bytes):
            admitted = [job for job in self.jobs if job.admitted or job in batch]
            for job in admitted:
                job.admitted = True
                job.had_company |= len(admitted) > 1
            name = batch[0].name + (f" and {len(batch) - 1} more" if len(batch) > 1 else "")
            self.say(f"{name}: next; {admission.memory_needed(admitted) / GIB:.0f} GiB planned")

    def _give_commands(self) -> None:
        for job in self.jobs:
            is_idle = job.admitted and job.next_command and not job.busy
            if is_idle and len(self._busy()) < self.max_busy and not self._must_take_turns(job):
                self._ask(job)
        # Spare cores import torch for later jobs, which takes seconds and no GPU memory.
        if any(job.admitted for job in self._busy()):
            for job in self.jobs:
                has_room = (
                    job.worker is None and len(self._busy()) < 0.75 * self.max_busy and self._host_has_room()
                )
                if has_room and not self._must_take_turns(job):
                    self._ask(job)
        for job in (busy := self._busy()):
            if job.next_command == "start":
                job.rows[0].prepared_beside = max(job.rows[0].prepared_beside, len(busy) - 1)

    def _must_take_turns(self, job: Job) -> bool:
        def is_quick_start(other: Job) -> bool:
            is_quick = other.role in MEASURED and not other.compiles_for_minutes
            return is_quick and other.next_command in ("start", "check")

        together = [job, *self._busy()]
        if len(together) > 1 and any(each.starts_alone and each.next_command == "start" for each in together):
            return True
        is_measured = job.ledger.run.caches != "shared" and is_quick_start(job)
        return is_measured and sum(map(is_quick_start, self._busy())) >= admission.MAX_QUICK_STARTS

    def _are_worth_pausing(self, busy: list[Job]) -> bool:
        """Whether only long compiles keep prepared jobs from being timed, and so from making room."""
        is_awaited = any(not job.admitted for job in self.jobs)
        return is_awaited and all(job.may_pause for job in busy) and bool(self._prepared_groups())

    def _prepared_groups(self) -> list[list[Job]]:
        groups: dict[object, list[Job]] = {}
        for job in self.jobs:
            if job.admitted:
                groups.setdefault(job.group, []).append(job)
        return [group for group in groups.values() if not any(job.next_command for job in group)]

    def _host_has_room(self) -> bool:
        memory = psutil.virtual_memory()
        workers = sum(job.worker is not None for job in self.jobs)
        return workers < MAX_WORKERS and bool(memory.available > memory.total / 2)

    def _ask(self, job: Job) -> None:
        if job.worker is None:
            job.worker = process.Worker(job.log, self._variables(job), self.timeout_s, job.variant.processes)
            run, requests = job.ledger.run, max(row.endurance_requests for row in job.rows)
            settings = {"device": run.environment.device, "prompts": run.prompts, "requests": requests}
            job.worker.ask("load", workload=job.workload, variant=job.variant, **settings)
        elif job.next_command == "build":
            cap = admission.fp32_cap(job) or job.ledger.memory_cap(job)
            job.worker.ask("build", memory_cap=cap, skips_setup=job.skips_offloading)
        else:
            job.worker.ask(str(job.next_command))

    def _variables(self, job: Job) -> dict[str, str]:
        """Each row has compile caches of its own, which are emptied for a cold start."""
        run, folder, variables = job.ledger.run, job.cache_folder, {}
        if run.caches != "shared" and job.role in MEASURED:
            if (job.role == "cold" or run.caches == "cold") and folder.exists():
                shutil.rmtree(folder)
            folder.mkdir(parents=True, exist_ok=True)
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
            variables["TRITON_CACHE_DIR"] = str(folder / "triton")
            variables["CUDA_CACHE_PATH"] = str(folder / "cuda")  # cuDNN compiles its attention at run time
        # A serving run's only slow compile gets every core, as it would on a server.
        is_only_compile = job.serves and sum(other.compiles_for_minutes for other in self.jobs) < 2
        gets_every_core = is_only_compile or job.starts_alone
        if self.max_busy > 1 and not gets_every_core and "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, (run.environment.cores or 1) // 4))
        return variables

    def _collect_replies(self) -> None:
        workers = {job: job.worker for job in self._busy() if job.worker}
        process.wait_for_any(workers.values())
        for job, worker in workers.items():
            if job.worker is not None and (reply := worker.reply()) is not None:
                if reply[0] == OK:
                    if job.next_command == "start" and worker.pauses:
                        begun, seconds = reply[1]["begun"], reply[1]["seconds"]
                        reply[1]["seconds"] = process.running_s(worker, begun, begun + seconds)
                    self._advance(job, reply[1], time.monotonic() - worker.asked_at)
                else:
                    self._fail(job, *reply)
        self.say("working on " + ", ".join(job.name for job in self._busy()), only_if_quiet=True)

    def _advance(self, job: Job, answer: Any, seconds: float) -> None:
        command = str(job.next_command)
        job.commands_done += 1
        job.ledger.record(job, command, answer)
        if command == "start":
            held = f", holds {answer['resident_bytes'] / GIB:.1f} GiB" if answer["resident_bytes"] else ""
            self.say(f"{job.name}: first image in {answer['seconds']:.1f} s{held}")
        elif command not in ("load", "build", "check"):
            self.say(f"{job.name}: took {seconds:.1f} s")
        if job.next_command is not None:
            return
        for other in self.jobs if job.role in MEASURED else ():
            if other.role == "timed" and other.rows[0] is job.rows[0]:
                other.resident_bytes = answer["resident_bytes"]
        if job.role != "timed":
            self._end([job])
        if job.role == "cold":
            job.cache_mark.touch()

    def _time_the_prepared(self) -> None:
        """Nothing else is at work now, and all that is admitted is timed jobs. Some may be paused."""
        needed = {id(row) for job in self.jobs if job.role != "timed" for row in job.rows}
        # One that started early has to make way, if something that it needs is to be tried again alone.
        in_the_way = [job for job in self.jobs if job.admitted and id(job.rows[0]) in needed]
        self._end(in_the_way)
        self.jobs += [job.again(job.alone) for job in in_the_way]
        for group in self._prepared_groups():
            for job in group:
                for command in job.quiet_commands:
                    if (answer := self._call(job, command)) is not None:
                        job.ledger.record(job, command, answer)
            if group := [job for job in group if job.worker]:
                self._time(group)

    def _time(self, group: list[Job]) -> None:
        """A workload's variants take turns, so that drift falls on all alike."""
        ledger, label = group[0].ledger, group[0].workload.label
        number = 1 + max(row.group or 0 for row in ledger.run.rows)
        for job in group:
            ledger.judge(job)
            job.rows[0].group = number
        self.say(f"{label}: timing {len(group)} variants, {ledger.run.rounds} rounds")
        for index in range(ledger.run.rounds):
            first = index % len(group)
            for job in group[first:] + group[:first]:
                is_due = job.rows[0].status == PENDING and len(job.rows[0].samples) <= index
                if is_due and (answer := self._call(job, "measure", round_index=index)) is not None:
                    ledger.add_sample(job, answer)
            self.say(f"{label}: round {index + 1} done", only_if_quiet=True)
        for job in group:
            if job.worker:
                self._profile(job)
        self._end(group)

    def _profile(self, job: Job) -> None:
        row, ledger = job.rows[0], job.ledger
        self.say(f"{job.name}: {row.samples[-1].wall_ms:.0f} ms, {row.status} {row.cause}")
        if ledger.wants_profile:
            trace = ledger.file_beside(row, ".trace.json")
            if (kernels := self._call(job, "profile", trace=str(trace.resolve()))) is not None:
                ledger.top_kernels.append((row, kernels))
                self.say(f"{job.name}: wrote {trace}")
        is_wanted = (
            ledger.wants_breakdown and row.variant in (FUSED, FUSED_FP8, FUSED_PORTABLE) and not job.serves
        )
        if is_wanted and job.worker and row.status == OK:
            job.worker.timeout_s = BREAKDOWN_TIMEOUT_S + 4 * row.samples[-1].wall_ms / 1000
            row.breakdown = self._call(job, "breakdown")
        ledger.save()

    def _call(self, job: Job, command: str, **arguments: Any) -> Any:
        """Wait for the answer. None if the job has failed, now or before."""
        if job.worker is None:
            return None
        status, answer = job.worker.call(command, **arguments)
        if status == OK:
            if command != "measure":
                self.say(f"{job.name}: {command} took {time.monotonic() - job.worker.asked_at:.1f} s")
            return answer
        if job.rows[0].status == PENDING:
            self._fail(job, status, answer)
        else:  # what comes after the timing cannot fail the row
            self._end([job])
            self.say(f"{job.name}: its {command} failed: {answer} (log: {job.log})")
            job.rows[0].add_note(f"its {command} failed: {answer}")
        return None

    def _fail(self, job: Job, status: str, cause: str) -> None:
        self._end([job])
        if status == OUT_OF_MEMORY and (cap := job.has_begun and job.ledger.memory_cap(job)):
            cause = f"it needs more than its cap of {cap / GIB:.2f} GiB: {cause}"
        elif status == OUT_OF_MEMORY and job.had_company:
            self.say(f"{job.name}: out of memory beside others; it will be tried alone")
            if job.role == "timed":
                job.rows[0].add_note("timed alone, after it ran out of memory beside other workers")
            self.jobs.append(job.again(alone=True))
            return
        elif job.role in REFERENCES or job.next_command in ("load", "build"):
            status, cause = CANNOT_RUN, f"before any variant was applied, {job.name}: {status}: {cause}"
        self.say(f"{job.name}: {status}: {cause} (log: {job.log})")
        for row in job.rows:
            if row.status == PENDING:
                row.status, row.cause = status, cause
        job.ledger.save()
        self._end([other for other in self.jobs if all(row.status != PENDING for row in other.rows)])

    def _end(self, jobs: list[Job]) -> None:
        self.jobs = [job for job in self.jobs if job not in jobs]
        process.stop([job.worker for job in jobs if job.worker is not None])
        for job in jobs:
            job.worker = None

    def _busy(self) -> list[Job]:
        return [job for job in self.jobs if job.busy]

    def say(self, message: str, only_if_quiet: bool = False) -> None:
        """The lines double as a record of where the run's time went."""
        now = time.monotonic() - self._begun
        if not only_if_quiet or now - self._last_said_s > QUIET_S:
            self._last_said_s = now
            done = sum(row.status != PENDING for row in self.rows)
            say(f"[{now:4.0f} s, {done}/{len(self.rows)} rows] {one_line(message)}", to_stderr=True)
