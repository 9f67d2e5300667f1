"""The `report` and `compare` commands."""

import json
from argparse import Namespace
from dataclasses import asdict

from compilefast.bench import results
from compilefast.bench.errors import EXIT_FAILED, BadInput
from compilefast.bench.files import say
from compilefast.bench.reading import breakdown, overview, ranks, render, serving_tables, summary, tables
from compilefast.bench.reading import compare as comparing
from compilefast.bench.reading.render import Table
from compilefast.bench.results import Run


def tables_of(run: Run) -> list[Table]:
    shown = [overview.headline_table(run), tables.environment_table(run)]
    for each in summary.by_workload(run).items():
        shown += [tables.speed_table(*each), tables.cost_table(*each), tables.accuracy_table(*each)]
    return shown + ranks.report(run) + breakdown.report(run) + serving_tables.report(run)


def report(arguments: Namespace) -> int:
    if arguments.targets and arguments.format == "csv":
        raise BadInput("--targets has no CSV form; valid formats: table, markdown, html")
    runs = {path: results.read(path) for path in arguments.files}
    if arguments.format == "csv":
        from compilefast.bench.reading import frames

        say(frames.as_csv(runs))
    elif arguments.targets:
        from compilefast.bench.project import targets

        render.emit([table for run in runs.values() for table in targets.report(run)], arguments.format)
    else:
        shown = overview.history_tables(runs) if len(runs) > 1 else tables_of(*runs.values())
        render.emit(shown, arguments.format)
    for file, run in runs.items() if arguments.plots else ():
        from compilefast.bench.reading import plots

        for kind in plots.kinds_of(run):
            plots.save(kind, run, path := arguments.plots / f"{file.stem}-{kind}.png")
            say(f"wrote {path}", to_stderr=True)
    return 0


def compare(arguments: Namespace) -> int:
    base, new = results.read(arguments.base), results.read(arguments.new)
    threshold = arguments.threshold / 100 if arguments.threshold else comparing.DEFAULT_THRESHOLD
    lines = comparing.compare(base, new, threshold, arguments.pair)
    regressed, gap = any(line.regressions for line in lines), comparing.why_incomplete(lines)
    table = comparing.comparison_table(lines, base, new, threshold)
    if arguments.format == "json":
        verdict = {"passed": not (regressed or gap), "error": gap, "threshold": threshold}
        document = verdict | {"warnings": comparing.differences(base, new), "rows": lines}
        # JSON has no infinity, which is the end of an interval from one round.
        plain = json.loads(json.dumps(document, default=asdict), parse_constant=lambda _: None)
        say(json.dumps(plain, indent=2))
    else:
        render.emit([table], arguments.format)
    render.add_to_step_summary(table)
    if gap and not regressed:
        raise BadInput(gap)
    return EXIT_FAILED if regressed else 0
