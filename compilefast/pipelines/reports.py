"""What became of each of a pipeline's components."""

import dataclasses
from typing import Any

from compilefast.counters import ComponentReport, Stats, total
from compilefast.engines.accelerator import accelerator_of
from compilefast.pipelines.components import Part, find_parts
from compilefast.pipelines.takeover import TORCH_COMPILED, was_taken_over
from compilefast.torch_internals import is_torch_compiled

_NOT_COMPILED = (
    "it is not compiled: it was restored, or swapped in and not yet taken over; call compile again"
)
_NOT_CALLED = "not called yet, or only through other methods than __call__, which run in eager"


class Components(dict[str, Stats]):
    """By the pipeline's attribute names. A part is found by its name in `explain`, such as "vae.decoder"."""

    def __missing__(self, name: str) -> Stats:
        component, _, path = name.partition(".")
        if component not in self or path not in self[component].components:
            raise KeyError(f"no component {name!r}; there are: {', '.join(self)}")
        return self[component].components[path]


def component_reports(target: Any) -> list[ComponentReport]:
    """One for each module, however many names it has."""
    first_names: dict[int, ComponentReport] = {}
    for part, report in _reports(target):
        first_names.setdefault(id(part.module), report)
    return list(first_names.values())


def stats_of(target: Any) -> Stats:
    reports = _reports(target)
    components = Components()
    for name in dict.fromkeys(part.component for part, _ in reports):
        own = [(part, report) for part, report in reports if part.component == name]
        components[name] = _sum(own, {part.path: report.stats for part, report in own if part.path})
    return _sum(reports, components)


def _sum(reports: list[tuple[Part, ComponentReport]], components: dict[str, Stats]) -> Stats:
    each_once = {id(part.module): report.stats for part, report in reports}
    return dataclasses.replace(total(each_once.values()), components=components)


def _reports(target: Any) -> list[tuple[Part, ComponentReport]]:
    parts = find_parts(target)
    is_whole = was_taken_over(target, parts)
    return [(part, _report(part)) for part in parts if is_whole or accelerator_of(part.module)]


def _report(part: Part) -> ComponentReport:
    accelerator = accelerator_of(part.module)
    if accelerator is None or is_torch_compiled(part.module):
        reason = TORCH_COMPILED if is_torch_compiled(part.module) else _NOT_COMPILED
        return ComponentReport(part.name, "none", Stats(fallbacks={reason: 0}))  # nothing counts its calls
    report = accelerator.counters.report(part.name, accelerator.options.engine)
    return report if report.stats.calls else dataclasses.replace(report, notes=(_NOT_CALLED,))
