"""Plots of the frame that `compilefast.bench.load` gives.

Every bar is named beside it and carries its value, so no reader depends on telling colours apart.
"""

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from compilefast.bench.catalog import steps_text
from compilefast.bench.errors import BadInput
from compilefast.bench.reading.render import one_line
from compilefast.bench.reading.summary import STAGES

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_BLUE, _ORANGE, _GREEN, _PURPLE, _SKY, _GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#999999",
)
_STAGE_STYLES = {
    "text": (_ORANGE, "//"),
    "denoise": (_SKY, ""),
    "vae": (_GREEN, "xx"),
    "other": (_PURPLE, ".."),
}
_PANELS_A_ROW = 3


def speed(frame: pd.DataFrame, hardware: str = "") -> Figure:
    figure = _figure(frame, "Denoising speed, higher is better", hardware)
    for axes, rows in _panels(figure, frame, "UNet calls per second (it/s)"):
        colours = [_BLUE if name == "fused" else _GREY for name in rows["variant"]]
        axes.barh(range(len(rows)), rows["it_per_s"].fillna(0), color=colours)
        _label_bars(axes, rows, rows["it_per_s"], "{:.1f}")
    return figure


def stages(frame: pd.DataFrame, hardware: str = "") -> Figure:
    figure = _figure(frame, "Time per call by stage, lower is better", hardware)
    for axes, rows in _panels(figure, frame, "wall clock (ms)"):
        left = pd.Series(0.0, index=rows.index)
        for stage, (colour, hatch) in _STAGE_STYLES.items():
            width = rows[f"{stage}_ms"].fillna(0)
            axes.barh(range(len(rows)), width, left=left, color=colour, hatch=hatch, label=STAGES[stage])
            left += width
        _label_bars(axes, rows, left.where(rows["status"] == "ok"), "{:.0f}")
    _add_legend(figure)
    return figure


def startup(frame: pd.DataFrame, hardware: str = "") -> Figure:
    figure = _figure(frame, "Time to the first image, lower is better", hardware)
    series = {
        "first process": ("first_image_s", _BLUE, ""),
        "second process": ("first_image_warm_s", _ORANGE, "//"),
    }
    for axes, rows in _panels(figure, frame, "time from applying the variant (s)"):
        for offset, (label, (column, colour, hatch)) in zip((-0.2, 0.2), series.items(), strict=True):
            places = [index + offset for index in range(len(rows))]
            bars = axes.barh(places, rows[column].fillna(0), 0.4, color=colour, hatch=hatch, label=label)
            texts = ["" if math.isnan(value) else f"{value:.1f}" for value in rows[column]]
            axes.bar_label(bars, texts, padding=3, fontsize="small")
        axes.set_xlim(0, 1.18 * axes.get_xlim()[1])
    _add_legend(figure)
    return figure


PLOTS = {"speed": speed, "stages": stages, "startup": startup}


def save(figure: Figure, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def _figure(frame: pd.DataFrame, title: str, hardware: str) -> Figure:
    if frame.empty:
        raise BadInput("there are no rows to plot")
    sizes = frame.groupby("workload").size()
    columns, lines = min(len(sizes), _PANELS_A_ROW), math.ceil(len(sizes) / _PANELS_A_ROW)
    size = (max(7.5, 4.4 * columns), 0.8 + lines * (1.2 + 0.32 * sizes.max()))
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(hspace=0.08))
    facts = ", ".join(filter(None, [hardware, " and ".join(frame["weights"].unique()) + " weights"]))
    figure.suptitle(f"{title}\n{one_line(facts)}", parse_math=False)
    return figure


def _panels(figure: Figure, frame: pd.DataFrame, unit: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    """One panel a workload, with a line for each of its variants."""
    groups = frame.groupby("workload", sort=False)
    for index, (label, rows) in enumerate(groups):
        axes = figure.add_subplot(
            math.ceil(len(groups) / _PANELS_A_ROW), min(len(groups), _PANELS_A_ROW), index + 1
        )
        first = rows.iloc[0]
        title = f"{label}, {first['height']}x{first['width']}, {steps_text(first['model'], first['steps'])}"
        axes.set_title(textwrap.fill(title, 45), fontsize="medium", parse_math=False)
        axes.set_yticks(
            range(len(rows)), [one_line(name)[-40:] for name in rows["variant"]], parse_math=False
        )
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_xlabel(unit)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes, rows


def _label_bars(axes: Any, rows: pd.DataFrame, values: pd.Series, spec: str) -> None:
    """A row with no value shows its status."""
    for place, (value, status) in enumerate(zip(values, rows["status"], strict=True)):
        end, text = (0, status) if math.isnan(value) else (value, spec.format(value))
        axes.annotate(text, (end, place), (3, 0), textcoords="offset points", va="center", parse_math=False)
    axes.set_xlim(0, 1.2 * values.fillna(0).max() or 1)


def _add_legend(figure: Figure) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
