"""Plots of the frames that `compilefast.bench.load` gives.

Every value is written out beside its name, and every line has its own marker, so no reader depends on
telling colours apart.
"""

import math
import textwrap
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, NullFormatter

from compilefast.bench.errors import BadInput
from compilefast.bench.models.catalog import steps_text
from compilefast.bench.reading import frames, serving
from compilefast.bench.reading.render import one_line
from compilefast.bench.reading.summary import STAGES, with_size
from compilefast.bench.results import OK, Run
from compilefast.bench.traffic import SEEN

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_BLUE, _ORANGE, _GREEN = "#0072B2", "#E69F00", "#009E73"
_PURPLE, _SKY, _GREY = "#CC79A7", "#56B4E9", "#999999"
_STAGE_STYLES = (_ORANGE, "//"), (_SKY, ""), (_GREEN, "xx"), (_PURPLE, "..")
_LINE_STYLES = ((_GREY, "s"), (_ORANGE, "^"), (_GREEN, "D"), (_PURPLE, "v"), (_SKY, "P"))
_PANELS_A_ROW = 3
_MAX_PANELS, _MAX_VARIANTS = 30, 60


def speed(frame: pd.DataFrame, hardware: str = "") -> Figure:
    figure = _figure(frame, "Denoising speed, higher is better", hardware)
    for axes, rows in _panels(figure, frame, "denoiser calls per second (it/s)"):
        colours = [_BLUE if name == "fused" else _GREY for name in rows["variant"]]
        axes.barh(range(len(rows)), rows["it_per_s"].fillna(0), color=colours)
        _label_bars(axes, rows, rows["it_per_s"], "{:.1f}")
    return figure


def stages(frame: pd.DataFrame, hardware: str = "") -> Figure:
    figure = _figure(frame, "Time per call by stage, lower is better", hardware)
    for axes, rows in _panels(figure, frame, "wall clock (ms)"):
        left = pd.Series(0.0, index=rows.index)
        for stage, (colour, hatch) in zip(STAGES, _STAGE_STYLES, strict=True):
            width = rows[f"{stage}_ms"].fillna(0)
            axes.barh(range(len(rows)), width, left=left, color=colour, hatch=hatch, label=STAGES[stage])
            left += width
        _label_bars(axes, rows, left.where(rows["status"] == "ok"), "{:.0f}")
    _add_legend(figure)
    return figure


def startup(frame: pd.DataFrame, hardware: str = "") -> Figure:
    figure = _figure(frame, "Time to the first image, lower is better", hardware)
    for axes, rows in _panels(figure, frame, "time from applying the variant (s)"):
        for label, column, offset, colour, hatch in (
            ("first process", "first_image_s", -0.2, _BLUE, ""),
            ("second process", "first_image_warm_s", 0.2, _ORANGE, "//"),
        ):
            places = [index + offset for index in range(len(rows))]
            bars = axes.barh(places, rows[column].fillna(0), 0.4, color=colour, hatch=hatch, label=label)
            texts = ["" if math.isnan(value) else f"{value:.1f}" for value in rows[column]]
            axes.bar_label(bars, texts, padding=3, fontsize="small")
        axes.set_xlim(0, 1.18 * axes.get_xlim()[1])
    _add_legend(figure)
    return figure


def latency(frame: pd.DataFrame, hardware: str = "") -> Figure:
    """Takes the frame of ``load(path, requests=True)``."""
    if "part" not in frame:
        raise BadInput("the latency plot needs the frame of load(path, requests=True)")
    stream = frame[frame["part"] == "stream"]
    figure = _figure(stream, "Latency over a stream of changing sizes, lower is better", hardware)
    groups = stream.groupby("workload", sort=False)
    figure.set_size_inches(9, 0.8 + 3.2 * len(groups))
    others = (name for name in stream["variant"].unique() if name != "fused")
    styles = dict(zip(others, cycle(_LINE_STYLES))) | {"fused": (_BLUE, "o")}
    for index, (label, rows) in enumerate(groups):
        axes = figure.add_subplot(len(groups), 1, index + 1)
        lines, names = [], []
        for (name, status), own in rows.groupby(["variant", "status"], sort=False):
            colour, marker = styles[name]
            lines += axes.plot(own["request"], own["wall_ms"] / 1000, color=colour, marker=marker)
            names.append(_short(name) + ("" if status == OK else f" ({status})"))
        for text in axes.legend(lines, names, frameon=False).get_texts():
            text.set_parse_math(False)
        _label_requests(axes, rows.drop_duplicates("request"))
        steps = steps_text(rows.iloc[0]["model"], rows.iloc[0]["steps"])
        axes.set_title(f"{label}, {steps}", fontsize="medium", parse_math=False)
    return figure


PLOTS = {"speed": speed, "stages": stages, "startup": startup, "latency": latency}


def kinds_of(run: Run) -> list[str]:
    has_stream = any(measured.stream for _, measured in serving.rows_of(run))
    return [kind for kind in PLOTS if has_stream or kind != "latency"]


def save(kind: str, run: Run, path: Path) -> None:
    frame = frames.request_frame(run) if kind == "latency" else frames.summary_frame(run)
    figure = PLOTS[kind](frame, run.environment.hardware)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _figure(frame: pd.DataFrame, title: str, hardware: str) -> Figure:
    if frame.empty:
        raise BadInput("there are no rows to plot")
    sizes = frame.groupby("workload")["variant"].nunique()
    if len(sizes) > _MAX_PANELS or sizes.max() > _MAX_VARIANTS:
        raise BadInput(f"a plot takes up to {_MAX_PANELS} workloads, and {_MAX_VARIANTS} variants of each")
    lines, columns = _grid(len(sizes))
    size = (max(7.5, 4.4 * columns), 0.8 + lines * (1.2 + 0.32 * sizes.max()))
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(hspace=0.08))
    facts = ", ".join(filter(None, [hardware, " and ".join(frame["weights"].unique()) + " weights"]))
    figure.suptitle(f"{title}\n{one_line(facts)}", parse_math=False)
    return figure


def _panels(figure: Figure, frame: pd.DataFrame, unit: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    """One panel a workload, with a line for each of its variants."""
    groups = frame.groupby("workload", sort=False)
    for index, (label, rows) in enumerate(groups, 1):
        axes = figure.add_subplot(*_grid(len(groups)), index)
        title = textwrap.fill(with_size(str(label), rows.iloc[0]), 45)
        axes.set_title(title, fontsize="medium", parse_math=False)
        names = [_short(each.variant) + (" (lossy)" if each.lossy else "") for each in rows.itertuples()]
        axes.set_yticks(range(len(rows)), names, parse_math=False)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_xlabel(unit)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes, rows


def _grid(panels: int) -> tuple[int, int]:
    return math.ceil(panels / _PANELS_A_ROW), min(panels, _PANELS_A_ROW)


def _short(name: str) -> str:
    return one_line(name)[-40:]


def _label_bars(axes: Any, rows: pd.DataFrame, values: pd.Series, spec: str) -> None:
    """A row with no value shows its status."""
    for place, (value, status) in enumerate(zip(values, rows["status"], strict=True)):
        end, text = (0, status) if math.isnan(value) else (value, spec.format(value))
        axes.annotate(text, (end, place), (3, 0), textcoords="offset points", va="center", parse_math=False)
    axes.set_xlim(0, 1.2 * values.fillna(0).max() or 1)


def _label_requests(axes: Any, requests: pd.DataFrame) -> None:
    names = [
        f"{each.height}x{each.width}" + ("" if each.change == SEEN else f"\n{one_line(each.change)}")
        for each in requests.itertuples()
    ]
    axes.set_xticks(requests["request"], names, fontsize="small", parse_math=False)
    axes.set_yscale("log")  # a compile takes hundreds of times as long as an image
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_ylabel("wall clock (s)")
    axes.spines[["top", "right"]].set_visible(False)


def _add_legend(figure: Figure) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
