"""The `run` command."""

import argparse
import math
import shlex
import shutil
import signal
import sys
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path

from compilefast.bench import results
from compilefast.bench.errors import BadInput
from compilefast.bench.files import portable, write_atomically
from compilefast.bench.reading import render, serving_tables, tables
from compilefast.bench.results import PENDING, Environment, Run
from compilefast.bench.running import caches, plan
from compilefast.bench.running.ledger import Ledger
from compilefast.bench.running.runner import Limits, Runner
from compilefast.bench.running.timeline import Timeline
from compilefast.bench.settings import RUN_KEYS, WORKLOAD_KEYS, Settings
from compilefast.bench.suite import settings_of

DEFAULT_FOLDER = Path("bench-runs")
EXIT_FAILED, EXIT_UNFINISHED, EXIT_INTERRUPTED = 1, 3, 130


def run(arguments: argparse.Namespace) -> int:
    keys = ("models", "variants", *WORKLOAD_KEYS, *RUN_KEYS)
    flags = {key: getattr(arguments, key) for key in keys if getattr(arguments, key) is not None}
    settings = settings_of(arguments.suite, flags)
    earlier = _earlier_run(arguments)

    from compilefast.bench.running import environment  # imports torch, which bad input need not wait for

    machine = environment.describe(arguments.device)
    cases = plan.cases_of(settings, machine.device)
    record = _new_run(settings, machine, cases, arguments.command_line)
    if earlier is not None:
        plan.resume(earlier, record, cases, arguments.retry_failed)
        record = earlier
    ledger = Ledger(record, arguments.output or _default_output(record))
    ledger.save()

    folder = Path(tempfile.gettempdir(), f"compilefast-bench-{uuid.uuid5(uuid.NAMESPACE_OID, record.id).hex}")
    folder.mkdir(mode=0o700, exist_ok=True)
    limits = Limits(
        jobs=arguments.jobs or math.ceil(0.75 * (machine.cores or 1)),
        memory_bytes=arguments.memory * 2**30
        if arguments.memory
        else environment.memory_budget(machine.device),
        timeout_s=arguments.timeout,
        stop_after_s=arguments.stop_after,
    )
    jobs = plan.jobs_for(cases, record.caches, lambda row: caches.is_filled(folder / ledger.label(row)))
    timeline = Timeline(record.rows)
    if machine.device == "cpu":
        timeline.say("No GPU is in use: running on the CPU, with tiny models in place of the random ones.")
    timeline.say(f"{machine.hardware}; results go to {ledger.path}, workers' logs to {folder}")
    runner = Runner(jobs, ledger, timeline, limits, folder, settings.prompts, arguments.profile)
    interrupted = _run_until_interrupted(runner)

    kernels = [tables.kernel_table(row, top) for row, top in runner.top_kernels]
    render.show([*tables.report(record), *serving_tables.report(record), *kernels])
    if any(row.status == PENDING for row in record.rows):
        timeline.say(
            f"Unfinished. To go on, repeat the command with: --resume -o {shlex.quote(str(ledger.path))}"
        )
        return EXIT_INTERRUPTED if interrupted else EXIT_UNFINISHED
    timeline.say(f"wrote {ledger.path}")
    if any(row.failed for row in record.rows):
        return EXIT_FAILED  # its folder stays, for the logs
    shutil.rmtree(folder, ignore_errors=True)
    return 0


def _run_until_interrupted(runner: Runner) -> bool:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runner.run()
    except KeyboardInterrupt:
        runner.ledger.save()
        print("Interrupted; all that was measured is saved.", file=sys.stderr)
        return True
    finally:
        signal.signal(signal.SIGTERM, previous)
    return False


def _earlier_run(arguments: argparse.Namespace) -> Run | None:
    """The run to resume, if any. Without `--resume`, only a finished result file is ever replaced."""
    path = arguments.output
    if arguments.retry_failed and not arguments.resume:
        raise BadInput("--retry-failed goes with --resume")
    if arguments.resume and path is None:
        raise BadInput("--resume needs the file to go on with: give -o FILE")
    if path is None or not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return None
    try:
        earlier = results.read(path)
    except BadInput as error:
        raise BadInput(f"{error}; choose another file for -o") from error
    if arguments.resume:
        return earlier
    if any(row.status == PENDING for row in earlier.rows):
        raise BadInput(f"{path} holds an unfinished run; add --resume, delete it, or choose another file")
    return None


def _new_run(settings: Settings, machine: Environment, cases: list[plan.Case], words: list[str]) -> Run:
    return Run(
        format_version=results.FORMAT_VERSION,
        environment=machine,
        rows=[case.row for case in cases],
        id=uuid.uuid4().hex,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=f"python -m compilefast.bench {shlex.join(map(portable, words))}".strip(),
        suite=settings.suite,
        rounds=settings.rounds,
        caches=settings.caches,
    )


def _default_output(record: Run) -> Path:
    write_atomically(DEFAULT_FOLDER / ".gitignore", "*\n")
    return DEFAULT_FOLDER / f"{datetime.now():%Y%m%d-%H%M%S}-{record.id[:4]}.json"
