"""The command line. Each command imports what it needs, so that reading results never waits for torch."""

import argparse
import pkgutil
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from compilefast.bench.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, BadInput, choose
from compilefast.bench.files import say
from compilefast.bench.reading.render import one_line
from compilefast.bench.running.settings import KEYS

AND = "--and"
_MACHINE_FLAGS = ("device", "jobs", "memory", "timeout", "stop_after")
_MESSAGE_CHARACTERS = 800


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; --help lists the flags")

    def print_help(self, file: Any = None) -> None:
        say(self.format_help())


def main(words: list[str]) -> int:
    try:
        arguments = parse(words)
        return pkgutil.resolve_name(f"compilefast.bench.{arguments.function}")(arguments)
    except (BadInput, OSError) as error:
        message, half = one_line(str(error)), _MESSAGE_CHARACTERS // 2
        if len(message) > _MESSAGE_CHARACTERS:
            message = f"{message[:half]} ... {message[-half:]}"
        say(f"error: {message}", to_stderr=True)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def parse(words: list[str]) -> argparse.Namespace:
    """Of runs that `--and` joins, the first one's flags, with the others' as `further_runs`."""
    parsers = _parsers()
    command, flags = "run", words
    if words and not words[0].startswith("-"):
        command, flags = choose("command", words[0], parsers), words[1:]
    if command != "run":
        return parsers[command].parse_args(flags)
    pieces = [list(piece) for is_joint, piece in groupby(flags, AND.__eq__) if not is_joint] or [[]]
    if len(pieces) <= flags.count(AND):
        raise BadInput(f"{AND} goes between the flags of two runs")
    parsers["run"].set_defaults(command_line=words)
    first, *first.further_runs = map(parsers["run"].parse_args, pieces)
    for name in _MACHINE_FLAGS:
        if any(getattr(further, name) is not None for further in first.further_runs):
            raise BadInput(f"--{name.replace('_', '-')} holds for all runs; give it before the first {AND}")
    return first


def _parsers() -> dict[str, argparse.ArgumentParser]:
    parsers: dict[str, argparse.ArgumentParser] = {}

    def command(name: str, function: str, purpose: str) -> Callable[..., object]:
        program = f"python -m compilefast.bench {name}".removesuffix(" run")
        # An abbreviation would stop working when a flag is added.
        parsers[name] = _Parser(program, description=purpose, allow_abbrev=False)
        parsers[name].set_defaults(function=function)
        return parsers[name].add_argument

    command("run", "running.command:run", "time pipelines; the default command")
    _run_flags(parsers["run"])

    add = command("report", "reading.commands:report", "show result files as tables, CSV or plots")
    add("files", type=Path, nargs="+", metavar="FILE", help="several give their history")
    add("--format", type=str.lower, choices=("table", "markdown", "csv", "html"), default="table")
    add("--plots", type=Path, metavar="FOLDER", help="also write PNG plots there")
    add("--targets", action="store_true", help="show compilefast's own targets instead of the rows")
    add("--bars", dest="targets", action="store_true", help=argparse.SUPPRESS)  # its name in 0.1.0

    add = command("compare", "reading.commands:compare", "judge a new result file against a base")
    add("base", type=Path)
    add("new", type=Path)
    add("--format", type=str.lower, choices=("table", "markdown", "html", "json"), default="table")
    add("--threshold", type=positive_number, metavar="PERCENT", help="for times (default: 5)")
    add("--pair", nargs=2, metavar="VARIANT", help="compare one of BASE with another of NEW")

    command("list", "running.suite:list_choices", "show the models, variants, set-ups and suites")

    add = command("counts", "project.counts:command", "for contributors: check bench/counts.json")
    add("--file", type=Path, default=Path("bench/counts.json"))
    add("--update", action="store_true", help="write the file instead of checking it")

    add = command("decoder", "project.decoder:command", "for contributors: a trained VAE decoder's PSNR")
    add("checkpoint", help="an AutoencoderKL's folder or Hub id; only its decoder needs weights")
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("--size", type=KEYS["size"].check, default=(512, 512), help="default: 512")
    add("--weights-note", default="", help=KEYS["weights_note"].help)

    add = command("publish", "project.publish:command", "for contributors: generate the docs' tables")
    add("--root", type=Path, default=Path(), help="the checkout (default: this folder)")
    add("--check", action="store_true", help="write nothing; exit 1 if a page is out of date")

    overview = [f"  {name:9}{parser.description}" for name, parser in parsers.items()]
    for parser in parsers.values():
        parser.epilog = "\n".join(["commands:", *overview])
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
    return parsers


def _run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure (a flag overrides the suite's key)").add_argument
    add("--suite", help="a name from `list`, or a TOML file")
    add("--quick", dest="suite", action="store_const", const="quick", help="the same as --suite quick")
    for name, key in KEYS.items():
        add(f"--{name.replace('_', '-')}", help=key.help, **key.flag)

    add = parser.add_argument_group("how to run").add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="the result file (default: one in bench-runs/)")
    add("--resume", action="store_true", help="go on with the unfinished rows of the result file")
    add("--retry-failed", action="store_true", help="with --resume, measure failed rows again too")
    add("--redo", action="store_true", help="measure these rows of the result file again; keep its others")
    add(AND, action="store_true", help="the flags after it are another run's; all runs share the machine")
    add("--device", type=str.lower, choices=("cuda", "cpu"), help="default: cuda, if there is one")
    add("--jobs", type=positive_count, help="workers that may be busy at once (default: 3/4 of the cores)")
    add("--memory", type=positive_number, metavar="GIB", help="memory to plan with (default: what is free)")
    add("--timeout", type=positive_number, metavar="S", help="for each step of a worker (default: 3600)")
    add("--stop-after", type=positive_number, metavar="S", help="begin no new row after this time; exits 3")
    add("--profile", action="store_true", help="write a Chrome trace of each row, and print its top kernels")


def positive_number(word: str) -> float:
    if not 0 < float(word) <= 1e12:
        raise ValueError(word)
    return float(word)


def positive_count(word: str) -> int:
    positive_number(word)
    return int(word)
