"""The project's own pages, generated from the result files under results/."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from compilefast.bench import results
from compilefast.bench.errors import EXIT_FAILED, BadInput
from compilefast.bench.files import MIB, read_text, say, write_atomically
from compilefast.bench.project import decoder, targets
from compilefast.bench.reading import (
    breakdown,
    compare,
    overview,
    plots,
    ranks,
    serving_tables,
    summary,
    tables,
)
from compilefast.bench.reading.render import Table, as_markdown, markdown_text, number, one_line
from compilefast.bench.reading.summary import Rows
from compilefast.bench.results import Row, Run
from compilefast.bench.tolerances import MAX_PSNR_DB
from compilefast.bench.variants import EAGER, FUSED, STOCK

HEADLINE, TRANSFORMERS, REGIONS, LOSSY = "h100", "h100-transformers", "h100-regions", "cpu-lossy"
REGIONS_FLUX, RANKS, PROJECTION = "h100-regions-flux", "h100-ranks", "h100-projection"
AROUND_THE_LOOP = "h100-around-the-loop"
DECODER_FILE = "results/decoder/h100.json"
NOISE_PAIR = ("fused", "fused-again")
_INTRODUCTION = """# Results

Each variant ran in a process of its own, and a model's variants took turns in every round, unless a note
says otherwise. It/s counts the denoising loop; a speed-up is that of a whole image, with its 95% interval.
Stock is `torch.compile` with NHWC weights and CUDA graphs. Random weights do the same arithmetic as trained
ones, and say nothing about image quality. First images began with empty caches, beside other workers, which
lengthens stock's most. [Benchmarks](benchmarks.md#method) has the whole method.

`make report` generates this page. `python -m compilefast.bench report FILE` gives every other figure of a
file, and the commands that measured any of its rows again.
"""


def command(arguments: Namespace) -> int:
    if arguments.check:
        for path in (stale := stale_pages(arguments.root)):
            say(f"{path} differs from what results/ gives; run `make report`")
        return EXIT_FAILED if stale else 0
    for path, text in pages(arguments.root).items():
        write_atomically(path, text)
        say(f"wrote {path}")
    for name, run in _runs(arguments.root).items():
        if kind := _plot_kind(name, run):
            plots.save(kind, run, arguments.root / "results" / f"{name}-{kind}.png")
    return 0


def stale_pages(root: Path) -> list[Path]:
    return [path for path, text in pages(root).items() if not path.exists() or _read(path) != text]


def pages(root: Path) -> dict[Path, str]:
    """Any page may hold a generated block, which is empty for as long as its result file is missing."""
    runs, readme = _runs(root), root / "README.md"
    if markers("headline")[0] not in _read(readme):
        raise BadInput(f"README.md has no place for its table; add {' and '.join(markers('headline'))}")
    blocks = {
        block: [table for name in names if name in runs for table in tables_of(runs[name])]
        for block, (tables_of, *names) in _BLOCKS.items()
    }
    written = {page: _read(page) for page in (readme, *sorted(root.glob("docs/*.md")))}
    texts = {page: _filled(text, blocks) for page, text in written.items() if "<!-- generated:" in text}
    sections = [_section(name, run) for name, run in runs.items()]
    if (file := root / DECODER_FILE).exists():
        sections.append(_decoder_section(decoder.read(file)))
    return texts | {root / "docs" / "results.md": "\n".join([_INTRODUCTION, *sections])}


def markers(name: str) -> tuple[str, str]:
    """The lines between which a page holds generated tables."""
    return f"<!-- generated:{name} -->", f"<!-- /generated:{name} -->"


def _filled(text: str, blocks: dict[str, list[Table]]) -> str:
    for name, content in blocks.items():
        before, begin, rest = text.partition(markers(name)[0])
        _, end, after = rest.partition(markers(name)[1])
        if begin and end:
            text = f"{before}{begin}\n{as_markdown(content) if content else ''}{end}{after}"
    return text


def _runs(root: Path) -> dict[str, Run]:
    """In the order of the page."""
    found = sorted(path.stem for path in root.glob("results/*.json") if not path.name.endswith(".trace.json"))
    names = dict.fromkeys([HEADLINE, *(name for name in _SECTIONS if name in found), *found])
    return {name: results.read(root / "results" / f"{name}.json") for name in names}


def _section(name: str, run: Run) -> str:
    title, tables_of = _SECTIONS.get(name, (name, _headline))
    machine, file = run.environment, f"results/{name}.json"
    facts = [
        f"{each} {machine.versions[each]}" for each in ("torch", "diffusers") if each in machine.versions
    ]
    commits = " and ".join(dict.fromkeys(summary.commit_of(row, run) for row in run.rows))
    about = markdown_text(", ".join([machine.hardware, *facts, f"commit {commits}", f"{run.rounds} rounds"]))
    plot = f" ([plot](../results/{name}-{kind}.png))" if (kind := _plot_kind(name, run)) else ""
    line = one_line(_own_part(run.command, name))
    source = f'<a id="results{name}json"></a>[{file}](../{file}){plot}: {about}, from `` {line} ``.'
    page = _SHOWN_ELSEWHERE.get(name)
    shown = f"The figures are in {page}.\n" if page else as_markdown(tables_of(run))
    return "\n\n".join([f"## {title}", source, shown])


def _decoder_section(measured: decoder.Measured) -> str:
    commit = markdown_text((measured.environment.commit or "unknown")[:7])
    source = f"[{DECODER_FILE}](../{DECODER_FILE}), from the `decoder` command at commit {commit}."
    return "\n\n".join(["## A trained VAE decoder", source, as_markdown([decoder.table(measured)])])


def _own_part(command: str, name: str) -> str:
    """Of runs that were joined by `--and`, the one that wrote this file."""
    program, _, flags = command.partition(".bench ")
    own = [part for part in flags.split(" --and ") if f"{name}.json" in part]
    return f"{program}.bench {own[0]}" if own else command


def _headline(run: Run) -> list[Table]:
    return [overview.headline_table(run)]


def _by_variant(run: Run, title: str, cell: Callable[[Row, Rows], str], notes: Iterable[str] = ()) -> Table:
    names = summary.variants_of(run.rows)
    lines = [
        [workload.label, *(cell(rows[name], rows) if name in rows else "-" for name in names)]
        for workload, rows in summary.by_workload(run).items()
    ]
    return Table(title, ["model", *names], lines, list(notes))


def _with_errors(run: Run) -> list[Table]:
    title = "The worst relative error of one call against fp32"
    errors = _by_variant(run, title, lambda row, _: number(summary.worst_error(row, "against_fp32"), ".1e"))
    return [overview.headline_table(run), errors]


def _whole_images(run: Run) -> list[Table]:
    """Each of our rows beside the plainest row that has the same set-up."""
    lines = []
    for workload, rows in summary.by_workload(run).items():
        peer = next((name for name in (EAGER, STOCK, FUSED) if name in rows), EAGER)
        for row in (row for name, row in rows.items() if name not in (EAGER, STOCK)):
            other = rows.get(peer) if row.variant != peer else None
            lines.append(
                [
                    summary.with_size(workload.model, workload),
                    workload.setup or "none",
                    row.variant,
                    ("stock" if peer == STOCK else peer) if other else "-",
                    " / ".join(number(summary.wall_ms(each), ".0f") for each in (row, other) if each),
                    str(summary.speedup(row, other) or "-"),
                    " / ".join(number(summary.peak_gib(each), ".1f") for each in (row, other) if each),
                ]
            )
    header = ["model", "set-up", "variant", "beside", "ms an image", "speed-up (95%)", "peak GiB"]
    title = f"A whole image on {run.environment.hardware}, {tables.weights_of(run.rows)}, {run.rounds} rounds"
    return [Table(title, header, lines, text_columns=4)]


def _starts(run: Run) -> list[Table]:
    lines = [
        [
            summary.label_of(row.workload, run),
            row.variant,
            *(number(row.first_image_s.get(caches), ".1f") for caches in ("cold", "warm")),
            str(row.prepared_beside),
        ]
        for row in run.rows
    ]
    header = ["model", "variant", "empty caches", "second process", "other workers busy"]
    title = f"Seconds to the first image on {run.environment.hardware}, {tables.weights_of(run.rows)}"
    return [Table(title, header, lines, text_columns=2)]


def _changes(run: Run) -> list[Table]:
    rows = [(row, row.serving) for row in run.rows if row.serving and row.serving.changes]
    each = [serving_tables.change_table(summary.label_of(row.workload, run), row, own) for row, own in rows]
    return [*each, *serving_tables.target_tables(run)]


def _psnr(run: Run, on_ranks: bool | None = None) -> list[Table]:
    """Of all rows, or of those with several ranks or with one."""
    shown = []
    for workload, rows in summary.by_workload(run).items():
        lines = [
            [
                row.variant,
                "yes" if row.changes_the_image else "no",
                number(row.psnr_db, ".1f") if row.status in results.PASSED else row.status,
            ]
            for row in rows.values()
            if on_ranks in (None, row.ranks > 1)
        ]
        title = f"{workload.model} on {run.environment.hardware}: {workload.describe()}"
        header = ["variant", "meant to change the image", "PSNR dB against eager"]
        notes = [f"Over one batch of {workload.batch} finished images; {MAX_PSNR_DB:g} dB is its ceiling."]
        shown.append(Table(title, header, lines, notes, text_columns=2))
    return shown


def _gains(run: Run) -> list[Table]:
    """Each variant of an ablation adds one thing to the one before it."""
    groups = summary.by_workload(run)
    lines = [
        [name, *(str(summary.speedup(rows.get(name), rows.get(previous)) or "-") for rows in groups.values())]
        for previous, name in pairwise(summary.variants_of(run.rows))
    ]
    title = f"Speed-up of a whole image over the line before (95%), {tables.weights_of(run.rows)}"
    return [Table(title, ["added", *(summary.label_of(workload, run) for workload in groups)], lines)]


def _memory(run: Run) -> list[Table]:
    def cell(row: Row, rows: Rows) -> str:
        if row.status != results.OK:
            return row.status
        ratio = summary.peak_over_eagers(row.variant, rows)
        share = f" ({ratio:.2f}x)" if ratio and row.variant != EAGER else ""
        return f"{number(summary.peak_gib(row), '.2f')}{share}, {tables.speed_cell(row)} it/s"

    notes = [
        f"{row.workload.label}, {row.variant}: {'; '.join(filter(None, [row.cause, *row.notes]))}"
        for row in run.rows
        if row.memory_limit
    ]
    title = f"Peak GiB (over eager's) and denoising speed, {tables.weights_of(run.rows)}"
    return [_by_variant(run, title, cell, notes)]


def _accuracy(run: Run) -> list[Table]:
    return [tables.accuracy_table(*each) for each in summary.by_workload(run).items()]


def _noise(run: Run) -> list[Table]:
    lines = compare.compare(run, run, pair=NOISE_PAIR)
    return [compare.comparison_table(lines, run, run, compare.DEFAULT_THRESHOLD)]


def _plot_kind(name: str, run: Run) -> str | None:
    if "latency" in plots.kinds_of(run):
        return "latency"
    if name in ("h100-noise", "h100-memory", AROUND_THE_LOOP, *_SHOWN_ELSEWHERE):
        return None
    return {"h100-ablation": "stages", "h100-startup": "startup"}.get(name, "speed")


def _read(path: Path) -> str:
    return read_text(path, "page", 16 * MIB)


_SECTIONS: dict[str, tuple[str, Callable[[Run], list[Table]]]] = {
    HEADLINE: ("Speed and accuracy", _with_errors),
    "h100-targets": ("Other schedulers, batches and dtypes", _headline),
    AROUND_THE_LOOP: ("SDXL with its fp32 VAE, and in one step", _whole_images),
    TRANSFORMERS: ("Transformers", _with_errors),
    "h100-startup": ("The first image", _starts),
    "h100-memory": ("Memory", _memory),
    "h100-serving": ("Changing sizes and LoRAs", serving_tables.target_tables),
    "h100-scales": ("Changing an adapter's scale", _changes),
    "h100-serving-transformers": ("Transformers under changing requests", serving_tables.target_tables),
    REGIONS: ("Offloading, hooks and caches", _whole_images),
    REGIONS_FLUX: ("FLUX with offloading and caches", _whole_images),
    RANKS: ("Several ranks", ranks.result_tables),
    PROJECTION: ("A projection for several GPUs", ranks.projection_tables),
    "h100-cifar10": ("A trained model", _accuracy),
    LOSSY: ("The step cache and stale patches on a trained model", _psnr),
    "h100-ablation": ("What each pass gains", _gains),
    "h100-noise": ("Noise between two processes", _noise),
}
_OFFLOADING_PAGE = "[Offloading, hooks and caches](offloading-and-hooks.md)"
_RANKS_PAGE = "[Several GPUs](several-gpus.md)"
_SHOWN_ELSEWHERE = {
    REGIONS: _OFFLOADING_PAGE,
    REGIONS_FLUX: _OFFLOADING_PAGE,
    RANKS: _RANKS_PAGE,
    PROJECTION: _RANKS_PAGE,
    LOSSY: f"{_OFFLOADING_PAGE} and {_RANKS_PAGE}",
}
# Each block's tables, and the files that it shows.
_BLOCKS: dict[str, tuple[Any, ...]] = {
    "headline": (_headline, HEADLINE),
    "transformers": (_headline, TRANSFORMERS),
    "targets": (
        targets.speed_tables,
        HEADLINE,
        "h100-targets",
        AROUND_THE_LOOP,
        TRANSFORMERS,
        "h100-startup",
        "h100-serving",
        "h100-scales",
        "h100-serving-transformers",
        REGIONS,
        REGIONS_FLUX,
        PROJECTION,
    ),
    "breakdown": (breakdown.report, HEADLINE, TRANSFORMERS),
    "regions": (_whole_images, REGIONS, REGIONS_FLUX),
    "step-cache": (partial(_psnr, on_ranks=False), LOSSY),
    "stale": (partial(_psnr, on_ranks=True), LOSSY),
    "ranks": (ranks.result_tables, RANKS),
    "projection": (ranks.projection_tables, PROJECTION),
}
