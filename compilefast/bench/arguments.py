"""The command line's flags."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from compilefast.bench import settings
from compilefast.bench.catalog import MODELS
from compilefast.bench.errors import BadInput, choose
from compilefast.bench.variants import VARIANTS

COMMANDS = {
    "run": "time pipelines; the default command",
    "report": "show a result file as tables, CSV or plots",
    "compare": "judge a new result file against a base; exits 1 on a regression or a failed row",
    "list": "show the models, variants and suites",
    "counts": "check the full-size models' exact counts against the committed file; needs no GPU",
    "publish": "generate the tables and plots of README.md and docs/ from results/",
}
AND = "--and"
_MACHINE_FLAGS = ("device", "jobs", "memory", "timeout", "stop_after")


def parse(words: list[str]) -> argparse.Namespace:
    names_command = bool(words) and not words[0].startswith("-")
    command = choose("command", words[0], COMMANDS) if names_command else "run"
    parser = argparse.ArgumentParser(
        prog="python -m compilefast.bench" + (f" {command}" if names_command else ""),
        description=COMMANDS[command],
        epilog="commands:\n" + "\n".join(f"  {name:9}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would stop working when a flag is added
    )
    parser.set_defaults(command=command, command_line=words)
    if command in _FLAGS:
        _FLAGS[command](parser)
    flags = words[1:] if names_command else words
    return _parse_runs(parser, flags) if command == "run" else parser.parse_args(flags)


def _parse_runs(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """The first run's flags, with those of the runs after each `--and` as `further_runs`."""
    pieces: list[list[str]] = [[]]
    for word in words:
        if word == AND:
            pieces.append([])
        else:
            pieces[-1].append(word)
    if len(pieces) > 1 and not all(pieces):
        raise BadInput(f"{AND} goes between the flags of two runs")
    first = parser.parse_args(pieces[0])
    parser.set_defaults(**dict.fromkeys(_MACHINE_FLAGS))
    first.further_runs = [parser.parse_args(piece) for piece in pieces[1:]]
    for name in _MACHINE_FLAGS:
        if any(getattr(further, name) is not None for further in first.further_runs):
            raise BadInput(f"--{name.replace('_', '-')} holds for all runs; give it before the first {AND}")
    return first


def _run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "what to measure (a flag overrides the suite's key of the same name)"
    ).add_argument
    add("--suite", help="a name from `list`, or a TOML file")
    add("--quick", dest="suite", action="store_const", const="quick", help="the same as --suite quick")
    add("--models", nargs="+", action="extend", metavar="MODEL", help=", ".join(MODELS))
    add(
        "--variants",
        nargs="+",
        action="extend",
        metavar="VARIANT",
        help=", ".join([*VARIANTS, "module:function"]),
    )
    add("--kind", help="steady: one request, repeated (default); serving: sizes and LoRAs change too")
    add("--size", help=f"one side, or HEIGHTxWIDTH: multiples of 8, up to {settings.MAX_SIZE}")
    add("--steps", help=f"up to {settings.MAX_STEPS}")
    add("--batch", help=f"images per call, up to {settings.MAX_BATCH}")
    add("--dtype", help=f"{', '.join(settings.DTYPES)} (default: fp16, and fp32 on the CPU)")
    add("--scheduler", help=f"{', '.join(settings.SCHEDULERS)} (default: euler)")
    add("--tiny", action=argparse.BooleanOptionalAction, help="tiny models (default: only on the CPU)")
    add("--checkpoint", help="trained weights: a Hub id, a folder or a .safetensors file")
    add("--second-checkpoint", help="the same for the ControlNet or the refiner")
    add("--weights-note", metavar="TEXT", help="a remark on the weights, which tables show")
    add("--prompts", metavar="FILE", help="a text file with one prompt a line")
    add("--rounds", help=f"timed images per row, 2 to {settings.MAX_ROUNDS} (default: 10)")
    add("--requests", help=f"in a serving row's soak, up to {settings.MAX_REQUESTS} (default: 200)")
    add("--caches", help="both: first images from empty, then warm caches (default); cold; shared: your own")

    add = parser.add_argument_group("how to run").add_argument
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the result file (default: a new one in bench-runs/)",
    )
    add("--resume", action="store_true", help="go on with the unfinished rows of the result file")
    add("--retry-failed", action="store_true", help="with --resume, measure failed rows again too")
    add(
        "--redo", action="store_true", help="measure these rows again in the result file, and keep its others"
    )
    add(AND, action="store_true", help="the flags after it are another run's; all runs share the machine")
    add("--device", type=str.lower, choices=("cuda", "cpu"), help="default: cuda, if there is one")
    add("--jobs", type=_positive(int), help="workers that may be busy at once (default: 3/4 of the cores)")
    add("--memory", type=_positive(float), metavar="GIB", help="memory to plan with (default: what is free)")
    add("--timeout", type=_positive(float), default=3600, metavar="S", help="for each step of a worker")
    add("--stop-after", type=_positive(float), metavar="S", help="begin no new case after this time; exits 3")
    add("--profile", action="store_true", help="write a Chrome trace of each row, and print its top kernels")


def _report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--format", type=str.lower, choices=("table", "markdown", "csv", "html"), default="table"
    )
    parser.add_argument("--bars", action="store_true", help="show the project's bars instead of the rows")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="also write PNG plots there")


def _compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--format", type=str.lower, choices=("table", "markdown", "html"), default="table")
    parser.add_argument("--threshold", type=_positive(float), metavar="PERCENT", help="default: 5")
    parser.add_argument("--pair", nargs=2, metavar="VARIANT", help="compare one of BASE with another of NEW")


def _counts_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--file", type=Path, default=Path("bench/counts.json"))
    parser.add_argument("--update", action="store_true", help="write the file instead of checking it")


def _publish_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", type=Path, default=Path(), help="the checkout (default: this folder)")
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if a page is out of date")


def _positive(kind: type) -> Callable[[str], float]:
    def positive_number(word: str) -> float:
        value = kind(word)
        if not 0 < value < math.inf:
            raise ValueError(word)
        return value

    return positive_number


_FLAGS = {
    "run": _run_flags,
    "report": _report_flags,
    "compare": _compare_flags,
    "counts": _counts_flags,
    "publish": _publish_flags,
}
