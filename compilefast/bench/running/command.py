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
from functools import partial
from pathlib import Path

from compilefast.bench import results
from compilefast.bench.errors import BadInput
from compilefast.bench.files import portable, write_atomically
from compilefast.bench.reading import render, report, tables
from compilefast.bench.results import PENDING, Environment, Row, Run
from compilefast.bench.running import caches, plan
from compilefast.bench.running.jobs import longest_first
from compilefast.bench.running.ledger import Ledger
from compilefast.bench.running.parts import Limits, Part
from compilefast.bench.running.runner import Runner
from compilefast.bench.running.timeline import Timeline
from compilefast.bench.settings import RUN_KEYS, WORKLOAD_KEYS, Settings
from compilefast.bench.suite import settings_of

DEFAULT_FOLDER = Path("bench-runs")
EXIT_FAILED, EXIT_UNFINISHED, EXIT_INTERRUPTED = 1, 3, 130


def run(arguments: argparse.Namespace) -> int:
    requests = [arguments, *arguments.further_runs]
    settings = [_settings(request) for request in requests]
    earlier = [_earlier_run(request) for request in requests]
    outputs = [request.output.resolve() for request in requests if request.output]
    ids = [record.id for record in earlier if record]
    if len(set(outputs)) < len(outputs) or len(set(ids)) < len(ids):
        raise BadInput("runs that are joined by --and each need a result file of their own")

    from compilefast.bench.running import environment  # imports torch, which bad input need not wait for

    machine = environment.describe(arguments.device)
    planned = [_plan(*each, machine) for each in zip(requests, settings, earlier, strict=True)]
    parts = [part for part, _ in planned]
    jobs = []
    for index, (part, cases) in enumerate(planned):
        part.ledger.save()
        part.folder.mkdir(mode=0o700, exist_ok=True)
        jobs += plan.jobs_for(cases, part.ledger.run.caches, partial(_has_filled_cache, part), index)
    limits = Limits(
        jobs=arguments.jobs or math.ceil(0.75 * (machine.cores or 1)),
        memory_bytes=arguments.memory * 2**30
        if arguments.memory
        else environment.memory_budget(machine.device),
        timeout_s=arguments.timeout,
        stop_after_s=arguments.stop_after,
    )
    timeline = Timeline([row for part in parts for row in part.ledger.run.rows])
    if machine.device == "cpu":
        timeline.say("No GPU is in use: running on the CPU, with tiny models in place of the random ones.")
    for part in parts:
        timeline.say(f"{machine.hardware}; results go to {part.ledger.path}, workers' logs to {part.folder}")
    interrupted = _run_until_interrupted(Runner(longest_first(jobs), parts, timeline, limits))
    return _conclude(parts, timeline, interrupted)


def _settings(arguments: argparse.Namespace) -> Settings:
    keys = ("models", "variants", *WORKLOAD_KEYS, *RUN_KEYS)
    flags = {key: getattr(arguments, key) for key in keys if getattr(arguments, key) is not None}
    return settings_of(arguments.suite, flags)


def _plan(
    arguments: argparse.Namespace, settings: Settings, earlier: Run | None, machine: Environment
) -> tuple[Part, list[plan.Case]]:
    cases = plan.cases_of(settings, machine.device)
    record = _new_run(settings, machine, cases, arguments.command_line)
    if earlier is not None:
        plan.resume(earlier, record, cases, partial(_is_replaced, arguments))
        record = earlier
    ledger = Ledger(record, arguments.output or _default_output(record))
    folder = Path(tempfile.gettempdir(), f"compilefast-bench-{uuid.uuid5(uuid.NAMESPACE_OID, record.id).hex}")
    return Part(ledger, folder, settings.prompts, arguments.profile), cases


def _is_replaced(arguments: argparse.Namespace, row: Row) -> bool:
    """With `--resume`, a `--redo` that was cut off goes on rather than begins again."""
    return bool(arguments.retry_failed and row.failed) if arguments.resume else True


def _has_filled_cache(part: Part, row: Row) -> bool:
    return caches.is_filled(part.folder / part.ledger.label(row))


def _conclude(parts: list[Part], timeline: Timeline, interrupted: bool) -> int:
    """Show each run's tables, and give the exit code of the one that fared worst."""
    codes = [0]
    for part in parts:
        record, path = part.ledger.run, part.ledger.path
        kernels = [tables.kernel_table(row, top) for row, top in part.top_kernels]
        render.show([*report.tables_of(record), *kernels])
        if any(row.status == PENDING for row in record.rows):
            timeline.say(
                f"Unfinished. To go on, repeat its command with: --resume -o {shlex.quote(str(path))}"
            )
            codes.append(EXIT_INTERRUPTED if interrupted else EXIT_UNFINISHED)
            continue
        timeline.say(f"wrote {path}")
        if any(row.failed for row in record.rows):
            codes.append(EXIT_FAILED)  # its folder stays, for the logs
        else:
            shutil.rmtree(part.folder, ignore_errors=True)
    return max(codes)


def _run_until_interrupted(runner: Runner) -> bool:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runner.run()
    except KeyboardInterrupt:
        for part in runner.parts:
            part.ledger.save()
        print("Interrupted; all that was measured is saved.", file=sys.stderr)
        return True
    finally:
        signal.signal(signal.SIGTERM, previous)
    return False


def _earlier_run(arguments: argparse.Namespace) -> Run | None:
    """The run to resume or redo, if any. Otherwise only a finished result file is ever replaced."""
    path = arguments.output
    if arguments.retry_failed and not arguments.resume:
        raise BadInput("--retry-failed goes with --resume")
    if arguments.resume and path is None:
        raise BadInput("--resume needs the file to go on with: give -o FILE")
    if arguments.redo and not (path and path.is_file()):
        raise BadInput("--redo needs the result file whose rows it replaces: give -o FILE")
    if path is None or not path.exists() or (path.is_file() and path.stat().st_size == 0):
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
