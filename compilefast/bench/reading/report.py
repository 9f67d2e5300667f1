"""Every table of one run."""

from compilefast.bench.reading import breakdown, serving_tables, tables
from compilefast.bench.reading.render import Table
from compilefast.bench.results import Run


def tables_of(run: Run) -> list[Table]:
    return [*tables.report(run), *breakdown.report(run), *serving_tables.report(run)]
