"""The `run` command."""

import math
import os
import shlex
import shutil
import signal
import uuid
from argparse import Namespace
from datetime import UTC, datetime
from pathlib import Path

from compilefast.bench import results
from compilefast.bench.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, EXIT_UNFINISHED, BadInput
from compilefast.bench.files import portable, write_atomically
from compilefast.bench.reading import commands, render, tables
from compilefast.bench.results import CANNOT_RUN, PENDING, Environment, Run
from compilefast.bench.running import plan
from compilefast.bench.running.jobs import Job, longest_first
from compilefast.bench.running.ledger import Ledger
from compilefast.bench.running.runner import Runner
from compilefast.bench.running.settings import KEYS, Settings
from compilefast.bench.running.suite import settings_of

DEFAULT_FOLDER = Path("bench-runs")
DEFAULT_TIMEOUT_S = 3600


def run(arguments: Namespace) -> int:
    requests = [arguments, *arguments.further_runs]
    settings = [_settings(request) for request in requests]
    earlier = [_earlier_run(request) for request in requests]
    outputs = [os.path.realpath(request.output) for request in requests if request.output]
    ids = [record.id for record in earlier if record]
    if len(set(outputs)) < len(outputs) or len(set(ids)) < len(ids):
        raise BadInput("runs that are joined by --and each need a result file of their own")

    from compilefast.bench.running import environment  # imports torch, which bad input need not wait for

    machine = environment.describe(arguments.device)
    planned = dict(_plan(*each, machine) for each in zip(requests, settings, earlier, strict=True))
    runner = Runner(
        longest_first([job for jobs in planned.values() for job in jobs]),
        [row for ledger in planned for row in ledger.run.rows],
        max_busy=arguments.jobs or math.ceil(0.75 * (machine.cores or 1)),
        memory_bytes=(arguments.memory or 0) * 2**30 or environment.free_memory(machine.device),
        timeout_s=arguments.timeout or DEFAULT_TIMEOUT_S,
        stop_after_s=arguments.stop_after,
    )
    for ledger in planned:
        if ledger.path.parent == DEFAULT_FOLDER and not DEFAULT_FOLDER.exists():
            write_atomically(DEFAULT_FOLDER / ".gitignore", "*\n")
        ledger.save()
        ledger.folder.mkdir(mode=0o700, exist_ok=True)
    if machine.device == "cpu":
        runner.say("No GPU is in use: running on the CPU, with tiny models in place of the random ones.")
    for ledger in planned:
        runner.say(f"{machine.hardware}; results go to {ledger.path}, workers' logs to {ledger.folder}")
    unfinished = _run_until_interrupted(runner)
    return max(_conclude(ledger, runner, unfinished) for ledger in planned)


def _settings(arguments: Namespace) -> Settings:
    flags = {key: value for key in KEYS if (value := getattr(arguments, key)) is not None}
    return settings_of(arguments.suite, flags)


def _earlier_run(arguments: Namespace) -> Run | None:
    """The run to resume or redo, if any. Otherwise only a finished result file is ever replaced."""
    path = arguments.output
    if arguments.retry_failed and not arguments.resume:
        raise BadInput("--retry-failed goes with --resume")
    if arguments.resume and path is None:
        raise BadInput("--resume needs the file to go on with: give -o FILE")
    if arguments.redo and not (path and path.is_file()):
        raise BadInput("--redo needs the result file whose rows it replaces: give -o FILE")
    if path is not None and path.exists() and not path.is_file():
        raise BadInput(f"{path} is no ordinary file; choose another for -o")
    if path is None or not path.exists() or path.stat().st_size == 0:
        return None
    try:
        earlier = results.read(path)
    except BadInput as error:
        raise BadInput(f"{error}; choose another file for -o") from error
    if arguments.resume or arguments.redo:
        return earlier
    if any(row.status == PENDING for row in earlier.rows):
        raise BadInput(f"{path} holds an unfinished run; add --resume, delete it, or choose another file")
    return None


def _plan(
    arguments: Namespace, settings: Settings, earlier: Run | None, machine: Environment
) -> tuple[Ledger, list[Job]]:
    cases = plan.cases_of(settings, machine.device, machine.gpus)
    record = Run(
        format_version=results.FORMAT_VERSION,
        environment=machine,
        rows=[case.row for case in cases],
        id=uuid.uuid4().hex,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=f"python -m compilefast.bench {shlex.join(map(portable, arguments.command_line))}".strip(),
        suite=settings.suite,
        rounds=settings.rounds,
        caches=settings.caches,
        prompts=settings.prompts,
    )
    if earlier is not None:
        # With `--resume`, a `--redo` that was cut off goes on rather than begins again.
        plan.resume(earlier, record, cases, redo=not arguments.resume, retry_failed=arguments.retry_failed)
    path = arguments.output or DEFAULT_FOLDER / f"{datetime.now():%Y%m%d-%H%M%S}-{record.id[:4]}.json"
    ledger = Ledger(earlier or record, path, arguments.profile, settings.breakdown, settings.start_alone)
    return ledger, plan.jobs_for(cases, ledger)


def _run_until_interrupted(runner: Runner) -> int:
    """The exit status for a run that has rows left."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runner.run()
    except KeyboardInterrupt:
        runner.say("Interrupted; all that was measured is saved.")
        return EXIT_INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)
    return EXIT_UNFINISHED


def _conclude(ledger: Ledger, runner: Runner, unfinished: int) -> int:
    """Show a run's tables, and give its exit status."""
    ledger.save()
    rows = ledger.run.rows
    render.emit([*commands.tables_of(ledger.run), *(tables.kernel_table(*top) for top in ledger.top_kernels)])
    if any(row.status == PENDING for row in rows):
        flags = shlex.join(["--resume", "-o", str(ledger.path)])
        runner.say(f"Unfinished. To go on, repeat its command with: {flags}")
        return unfinished
    runner.say(f"wrote {ledger.path}")
    if not (failed := [row for row in rows if row.failed]):
        shutil.rmtree(ledger.folder, ignore_errors=True)  # otherwise it stays, for the logs
        return 0
    return EXIT_BAD_INPUT if all(row.status == CANNOT_RUN for row in failed) else EXIT_FAILED
