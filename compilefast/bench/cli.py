"""The commands. Each imports what it needs, so that reading results never waits for torch."""

import os
import sys
import tomllib
from argparse import Namespace

from compilefast.bench import results, suite
from compilefast.bench.arguments import parse
from compilefast.bench.catalog import MODELS
from compilefast.bench.errors import BadInput
from compilefast.bench.reading import bars, compare, render, report
from compilefast.bench.reading.render import Table
from compilefast.bench.variants import VARIANTS

EXIT_BAD_INPUT = 2


def main(words: list[str]) -> int:
    try:
        arguments = parse(words)
        return _COMMANDS[arguments.command](arguments)
    except BadInput as error:
        print(f"error: {render.one_line(str(error))}", file=sys.stderr)
        return EXIT_BAD_INPUT


def _run(arguments: Namespace) -> int:
    from compilefast.bench.running.command import run

    return run(arguments)


def _report(arguments: Namespace) -> int:
    from compilefast.bench.reading import frames

    if arguments.bars and arguments.format == "csv":
        raise BadInput("--bars has no CSV form; valid formats: table, markdown, html")
    run = results.read(arguments.file)
    if arguments.format == "csv":
        print(frames.as_csv(run), end="")
    elif arguments.bars:
        render.emit(bars.bar_tables(run), arguments.format)
    else:
        render.emit(report.tables_of(run), arguments.format)
    if arguments.plots:
        from compilefast.bench.reading import plots

        for kind in plots.kinds_of(run):
            path = arguments.plots / f"{arguments.file.stem}-{kind}.png"
            plots.save(plots.draw(kind, run), path)
            print(f"wrote {path}", file=sys.stderr)
    return 0


def _compare(arguments: Namespace) -> int:
    base, new = results.read(arguments.base), results.read(arguments.new)
    threshold = arguments.threshold / 100 if arguments.threshold else compare.DEFAULT_THRESHOLD
    comparisons = compare.compare(base, new, threshold, arguments.pair)
    _emit_for_ci(compare.comparison_table(comparisons, base, new, threshold), arguments.format)
    return int(any(comparison.blocks for comparison in comparisons))


def _list(_arguments: Namespace) -> int:
    models = [[name, info.description, str(info.size), str(info.steps)] for name, info in MODELS.items()]
    variants = [[name, variant.description] for name, variant in VARIANTS.items()]
    variants.append(["package.module:function", "your own: it takes the pipeline, and changes or returns it"])
    suites = [
        [name, tomllib.loads(path.read_text())["description"]] for name, path in suite.shipped().items()
    ]
    render.show(
        [
            Table("Models", ["model", "what", "size", "steps"], models, text_columns=2),
            Table("Variants", ["variant", "what"], variants, text_columns=2),
            Table("Suites", ["suite", "what"], suites, text_columns=2),
        ]
    )
    return 0


def _counts(arguments: Namespace) -> int:
    from compilefast.bench import counts

    if arguments.update:
        counts.write(measured := counts.measure(), arguments.file)
        changes = []
    else:
        committed = counts.read(arguments.file)
        changes = counts.differences(committed, measured := counts.measure())
    _emit_for_ci(counts.table(measured, changes), "table")
    return int(bool(changes))


def _publish(arguments: Namespace) -> int:
    from compilefast.bench.reading import publish

    if arguments.check:
        stale = publish.stale_pages(arguments.root)
        for path in stale:
            print(f"{path} differs from what results/ gives; run `make report`")
        return int(bool(stale))
    for path in publish.publish(arguments.root):
        print(f"wrote {path}")
    return 0


def _emit_for_ci(table: Table, format_name: str) -> None:
    render.emit([table], format_name)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as step_summary:
                step_summary.write("\n" + render.as_markdown([table]))
        except OSError as error:
            raise BadInput(f"cannot append to $GITHUB_STEP_SUMMARY, {path}: {error.strerror}") from error


_COMMANDS = {
    "run": _run,
    "report": _report,
    "compare": _compare,
    "list": _list,
    "counts": _counts,
    "publish": _publish,
}
