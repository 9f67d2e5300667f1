"""The project's own pages, generated from the result files under results/."""

import re
from itertools import pairwise
from pathlib import Path

from compilefast.bench import results
from compilefast.bench.errors import BadInput
from compilefast.bench.files import MIB, read_text, write_atomically
from compilefast.bench.reading import bars, breakdown, compare, plots, render, report, summary, tables
from compilefast.bench.reading.render import Table
from compilefast.bench.results import Run

HEADLINE, TARGETS = "h100", "h100-targets"
NOISE_PAIR = ("fused", "fused-again")
_INTRODUCTION = """# Results

`make report` generates this page from the files under results/. [Benchmarks](benchmarks.md) explains each
column. Stock is `torch.compile` with NHWC weights in reduce-overhead mode.
"""


def publish(root: Path) -> list[Path]:
    """Write the pages and their plots, and return their paths."""
    runs, texts = _runs(root), pages(root)
    for path, text in texts.items():
        write_atomically(path, text)
    images = []
    for name, run in runs.items():
        for kind in _plot_kinds(run):
            images.append(root / "results" / f"{name}-{kind}.png")
            plots.save(plots.draw(kind, run), images[-1])
    return [*texts, *images]


def stale_pages(root: Path) -> list[Path]:
    return [path for path, text in pages(root).items() if not path.exists() or _read(path) != text]


def pages(root: Path) -> dict[Path, str]:
    runs = _runs(root)
    readme, performance = root / "README.md", root / "docs" / "performance.md"
    sections = [_section(name, run) for name, run in runs.items()]
    texts = {
        readme: _filled(readme, headline=[tables.headline_table(runs[HEADLINE])]),
        root / "docs" / "results.md": "\n".join([_INTRODUCTION, *sections]),
    }
    if performance.exists():
        judged = [runs[name] for name in (HEADLINE, TARGETS) if name in runs]
        targets = [table for run in judged for table in bars.target_tables(run)]
        texts[performance] = _filled(performance, targets=targets, breakdown=breakdown.report(runs[HEADLINE]))
    return texts


def markers(name: str) -> tuple[str, str]:
    """The lines between which a page holds generated tables."""
    return f"<!-- generated:{name} -->", f"<!-- /generated:{name} -->"


def _filled(path: Path, **places: list[Table]) -> str:
    text = _read(path)
    for name, content in places.items():
        before, begin, rest = text.partition(markers(name)[0])
        _, end, after = rest.partition(markers(name)[1])
        if not (begin and end):
            raise BadInput(
                f"{path.name} has no place for a table; add the lines {' and '.join(markers(name))}"
            )
        generated = (
            render.as_markdown(content) if content else "The files under results/ have no such figures.\n"
        )
        text = f"{before}{begin}\n{generated}{end}{after}"
    return text


def _runs(root: Path) -> dict[str, Run]:
    """The headline run first."""
    folder = root / "results"
    others = sorted(path.stem for path in folder.glob("*.json") if not path.name.endswith(".trace.json"))
    return {name: results.read(folder / f"{name}.json") for name in dict.fromkeys([HEADLINE, *others])}


def _section(name: str, run: Run) -> str:
    if name == HEADLINE:
        leading = [tables.headline_table(run), *bars.bar_tables(run)]
    elif name == TARGETS:
        leading = bars.target_tables(run)
    elif run.suite == "noise":
        verdicts = compare.compare(run, run, pair=NOISE_PAIR)
        leading = [compare.comparison_table(verdicts, run, run, compare.DEFAULT_THRESHOLD)]
    else:
        leading = [_gain_table(run)] if run.suite == "ablation" else []
    images = [f"![{kind} of each variant](../results/{name}-{kind}.png)\n" for kind in _plot_kinds(run)]
    parts = [f"## results/{re.sub(r'[^A-Za-z0-9.-]', '-', name)}.json\n"]
    parts += [render.as_markdown(leading)] if leading else []
    return "\n".join([*parts, *images, render.as_markdown(report.tables_of(run))])


def _gain_table(run: Run) -> Table:
    """Each variant of an ablation adds one thing to the one before it."""
    groups = summary.by_workload(run)
    names = list(dict.fromkeys(row.variant for row in run.rows))
    lines = [
        [name, *(str(summary.speedup(rows.get(name), rows.get(previous)) or "-") for rows in groups.values())]
        for previous, name in pairwise(names)
    ]
    title = f"Speed-up of a whole image over the line before (95%), {tables.weights_of(run.rows)}"
    return Table(title, ["added", *(summary.label_of(workload, run) for workload in groups)], lines)


def _plot_kinds(run: Run) -> list[str]:
    if "latency" in plots.kinds_of(run):
        return ["latency"]
    return {"ablation": ["stages"], "noise": []}.get(run.suite or "", ["speed"])


def _read(path: Path) -> str:
    return read_text(path, "page", 16 * MIB)
