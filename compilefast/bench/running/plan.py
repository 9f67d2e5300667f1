"""From settings to the rows of a run, new or resumed, and the jobs that will fill them."""

import importlib.util
import json
from dataclasses import dataclass, replace
from itertools import zip_longest

from compilefast.bench import results
from compilefast.bench.errors import BadInput
from compilefast.bench.files import portable
from compilefast.bench.models import checkpoints
from compilefast.bench.models.catalog import MODELS
from compilefast.bench.results import (
    PASSED,
    PENDING,
    SERVING,
    SKIPPED,
    Continuation,
    Row,
    Run,
    Serving,
    Workload,
)
from compilefast.bench.running.jobs import ENDURANCE_REFERENCES, Job
from compilefast.bench.running.ledger import Ledger
from compilefast.bench.running.settings import Settings, workload_of
from compilefast.bench.variants import EAGER, VARIANTS, Variant, for_changing_sizes, why_unavailable


@dataclass
class Case:
    workload: Workload  # as the row's, but with the checkpoints' whole paths
    variant: Variant
    row: Row


def cases_of(settings: Settings, device: str, gpus: int = 1) -> list[Case]:
    cases: list[Case] = []
    for entry in settings.models:
        workload = workload_of(entry, device)
        checkpoints.check(workload)
        first, second = (each and portable(each) for each in workload.checkpoints)
        recorded = replace(workload, checkpoint=first, second_checkpoint=second)
        if any(case.row.workload == recorded for case in cases):
            raise BadInput(f"models: {workload.model} ({recorded.describe()}) is given twice")
        note, digest = entry.get("weights_note", ""), checkpoints.digest(workload)
        for variant in settings.variants:
            if variant.name in entry.get("without", ()):
                continue
            row = Row(recorded, variant.name, lossy=variant.lossy, weights_note=note, weights_digest=digest)
            if variant.ranks > 1:
                _require_fit_for_ranks(workload, variant)
                row.ranks, row.is_rehearsal = variant.ranks, variant.is_rehearsal
                row.shares_device = variant.processes > gpus
            if variant.name != EAGER:
                row.memory_limit = variant.memory_limit or entry.get("memory_limit")
                variant = replace(variant, memory_limit=row.memory_limit)
            if workload.kind == SERVING:
                variant, row.serving = for_changing_sizes(variant), _serving_for(workload, variant, settings)
            definition = {"function": variant.function, "options": variant.options}
            row.definition = json.loads(json.dumps(definition, default=str), parse_constant=str)
            if reason := why_unavailable(variant, device):
                row.status, row.cause = SKIPPED, reason
            cases.append(Case(workload, variant, row))
    if not cases:
        raise BadInput("every variant is left out by a model's `without`; choose others with --variants")
    return cases


def resume(earlier: Run, fresh: Run, cases: list[Case], redo: bool, retry_failed: bool) -> None:
    """Have `cases` go on from the rows of `earlier`, or anew where those are replaced. New ones are added."""
    _require_equal("hardware", earlier.environment.hardware, fresh.environment.hardware)
    for name, version in earlier.environment.versions.items():
        if name != "compilefast":  # each row names its commit instead
            _require_equal(name, version, fresh.environment.versions.get(name, version))
    for name in ("rounds", "caches"):
        _require_equal(name, getattr(earlier, name), getattr(fresh, name))
    _require_same_prompts(earlier, fresh.prompts)
    digests = {case.row.workload: case.row.weights_digest for case in cases}
    places = {row.key: index for index, row in enumerate(earlier.rows)}
    if not any(case.row.key in places for case in cases):
        raise BadInput(f"cannot resume: the file has none of these rows; it was begun by: {earlier.command}")
    for case in cases:
        if case.row.key not in places:
            earlier.rows.append(case.row)
            continue
        row = earlier.rows[places[case.row.key]]
        if redo and row.status in PASSED and case.row.status == SKIPPED:
            raise BadInput(f"cannot redo {row.variant}: {case.row.cause}; leave it out with --variants")
        if redo or row.status == SKIPPED or (retry_failed and row.failed):
            earlier.rows[places[row.key]] = case.row
            continue
        _require_equal(f"{row.variant} defined as", row.definition, case.row.definition)
        for name in ("lossy", "memory_limit", "ranks", "is_rehearsal", "shares_device"):
            _require_equal(f"{row.variant} with {name}", getattr(row, name), getattr(case.row, name))
        _require_equal("requests", row.endurance_requests, case.row.endurance_requests)
        if row.status == PENDING and len(row.samples) >= earlier.rounds:
            raise BadInput(f"cannot resume: {row.variant} is pending with all its rounds done; use --redo")
        case.row = row
    for row in earlier.rows:
        if row.weights_digest and row.workload in digests:
            _require_equal("weights with the checksum", row.weights_digest, digests[row.workload])

    earlier.prompts = fresh.prompts
    if pending := [case.row for case in cases if case.row.status == PENDING]:
        earlier.continuations.append(Continuation(fresh.command, fresh.started, fresh.environment))
    for row in pending:
        if row.samples:
            row.add_note(f"resumed in a new process after round {len(row.samples)}")
        if fresh.environment.commit != earlier.environment.commit:
            row.add_note(f"{results.AT_COMMIT}{fresh.environment.commit}")


def jobs_for(cases: list[Case], ledger: Ledger) -> list[Job]:
    pending = [case for case in cases if case.row.status == PENDING]
    jobs = []
    for workload in dict.fromkeys(case.workload for case in pending):
        rows = [case.row for case in pending if case.workload == workload]
        jobs.append(Job("reference", workload, VARIANTS[EAGER], rows, ledger))
        if untested := list(filter(_awaits_endurance_test, rows)):
            jobs += [Job(role, workload, VARIANTS[EAGER], untested, ledger) for role in ENDURANCE_REFERENCES]
    for case in pending:
        timed = Job("timed", case.workload, case.variant, [case.row], ledger)
        is_cached = "cold" in case.row.first_image_s and timed.cache_mark.exists()
        if ledger.run.caches == "both" and case.variant.startup != "none" and not is_cached:
            jobs.append(replace(timed, role="cold"))
        if _awaits_endurance_test(case.row):
            jobs.append(replace(timed, role="endurance"))
        jobs.append(timed)
    return jobs


def _require_fit_for_ranks(workload: Workload, variant: Variant) -> None:
    if workload.kind == SERVING:
        raise BadInput(f"the variant {variant.name} has several ranks, which is not valid for a serving run")
    if workload.model == "sdxl-refiner":  # the exchanges of two UNets could not be told apart
        raise BadInput(f"the variant {variant.name} has several ranks, which is not valid for sdxl-refiner")


def _require_equal(what: str, before: object, now: object) -> None:
    if before != now:
        raise BadInput(f"cannot resume: the file has {what} {before}, and this run {now}")


def _require_same_prompts(earlier: Run, prompts: list[str]) -> None:
    """A file that does not list its prompts still has those of its samples."""
    pairs = list(zip_longest(earlier.prompts, prompts)) if earlier.prompts else []
    samples = [sample for row in earlier.rows for sample in row.samples if sample.prompt]
    for before, now in pairs + [(each.prompt, prompts[each.seed % len(prompts)]) for each in samples]:
        if before != now:
            there, here = (f"{prompt!r:.100}" if prompt else "none" for prompt in (before, now))
            difference = f"where the file has {there}, this run has {here}"
            raise BadInput(f"cannot resume with other prompts: {difference}")


def _awaits_endurance_test(row: Row) -> bool:
    return row.serving is not None and len(row.serving.soak) < row.endurance_requests


def _serving_for(workload: Workload, variant: Variant, settings: Settings) -> Serving:
    """Eager has nothing that could go stale, and Inductor would compile for minutes at each LoRA.

    Nor is there an endurance test for a variant whose images are not meant to be eager's.
    """
    if variant.memory_limit:
        raise BadInput(
            "memory_limit is not valid for a serving run: eager's peak is that of one size, with no LoRA"
        )
    if (
        variant.startup != "seconds"
        or variant.is_fp8
        or variant.lossy
        or not MODELS[workload.model].takes_loras
    ):
        return Serving()
    if importlib.util.find_spec("peft") is None:
        raise BadInput("a serving run loads LoRAs, for which diffusers needs peft: pip install peft")
    return Serving(soak_requests=settings.requests, has_changes=True)
