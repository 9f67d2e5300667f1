"""From settings to the rows of a run, new or resumed, and the jobs that will fill them."""

import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub

from compilefast.bench.catalog import CIFAR10_CHECKPOINT
from compilefast.bench.errors import BadInput
from compilefast.bench.files import portable
from compilefast.bench.results import OK, PENDING, SERVING, SKIPPED, Continuation, Row, Run, Serving, Workload
from compilefast.bench.running.jobs import TWINS, Job, longest_first
from compilefast.bench.running.ledger import add_note
from compilefast.bench.settings import Settings, workload_of
from compilefast.bench.variants import EAGER, VARIANTS, Variant, for_changing_sizes, why_unavailable


@dataclass
class Case:
    workload: Workload  # as the row's, but with the checkpoints' whole paths
    variant: Variant
    row: Row


def cases_of(settings: Settings, device: str) -> list[Case]:
    cases: list[Case] = []
    for entry in settings.models:
        workload = workload_of(entry, device)
        _check_checkpoints(workload)
        recorded = replace(
            workload,
            checkpoint=workload.checkpoint and portable(workload.checkpoint),
            second_checkpoint=workload.second_checkpoint and portable(workload.second_checkpoint),
        )
        if any(case.row.workload == recorded for case in cases):
            raise BadInput(f"models: {workload.model} ({recorded.describe()}) is given twice")
        for variant in settings.variants:
            if variant.name in entry.get("without", ()):
                continue
            serving = None
            if workload.kind == SERVING:
                variant, serving = for_changing_sizes(variant), _serving_for(variant, settings)
            definition = {"function": variant.function, "options": variant.options}
            row = Row(recorded, variant.name, weights_note=entry.get("weights_note", ""), serving=serving)
            row.definition = json.loads(json.dumps(definition, default=str))
            if reason := why_unavailable(variant, device):
                row.status, row.cause = SKIPPED, reason
            cases.append(Case(workload, variant, row))
    if not cases:
        raise BadInput("every variant is left out by a model's `without`; choose others with --variants")
    return cases


def resume(earlier: Run, fresh: Run, cases: list[Case], is_replaced: Callable[[Row], bool]) -> None:
    """Have `cases` go on from the rows of `earlier`, or anew where `is_replaced`. New ones are added."""
    for what, before, now in (
        ("hardware", earlier.environment.hardware, fresh.environment.hardware),
        ("library versions", earlier.environment.versions, fresh.environment.versions),
        ("rounds", earlier.rounds, fresh.rounds),
        ("caches", earlier.caches, fresh.caches),
    ):
        if before != now:
            raise BadInput(f"cannot resume: the file has {what} {before}, and this run {now}")
    places = {row.key: index for index, row in enumerate(earlier.rows)}
    if not any(case.row.key in places for case in cases):
        raise BadInput(f"cannot resume: the file has none of these rows; it was begun by: {earlier.command}")
    for case in cases:
        if case.row.key not in places:
            earlier.rows.append(case.row)
            continue
        row = earlier.rows[places[case.row.key]]
        if row.status == OK and case.row.status == SKIPPED and is_replaced(row):
            raise BadInput(f"cannot redo {row.variant}: {case.row.cause}; leave it out with --variants")
        if row.status == SKIPPED or is_replaced(row):
            earlier.rows[places[row.key]] = case.row
        elif row.definition != case.row.definition:
            raise BadInput(f"cannot resume: the file defines the variant {row.variant!r} in another way")
        elif row.soak_requests != case.row.soak_requests:
            planned = f"requests {row.soak_requests}, and this run {case.row.soak_requests}"
            raise BadInput(f"cannot resume: the file has {planned}")
        else:
            case.row = row
    pending = [case.row for case in cases if case.row.status == PENDING]
    if pending:
        earlier.continuations.append(Continuation(fresh.command, fresh.started, fresh.environment))
    for row in pending:
        if row.samples:
            add_note(row, f"resumed in a new process after round {len(row.samples)}")
        if fresh.environment.commit != earlier.environment.commit:
            add_note(row, f"measured at commit {fresh.environment.commit}")


def jobs_for(
    cases: list[Case], caches: str, has_filled_cache: Callable[[Row], bool], part: int = 0
) -> list[Job]:
    pending = [case for case in cases if case.row.status == PENDING]
    jobs = []
    for workload in dict.fromkeys(case.workload for case in pending):
        rows = [case.row for case in pending if case.workload == workload]
        jobs.append(Job("reference", workload, VARIANTS[EAGER], rows, part))
        if soaked := [row for row in rows if row.awaits_soak]:
            jobs += [Job(role, workload, VARIANTS[EAGER], soaked, part) for role in TWINS]
    for case in pending:
        own = case.workload, case.variant, [case.row], part
        cached = "cold" in case.row.first_image_s and has_filled_cache(case.row)
        is_cold = caches == "both" and case.variant.startup != "none" and not cached
        if is_cold:
            jobs.append(Job("cold", *own))
        if case.row.awaits_soak:
            jobs.append(Job("soak", *own))
        jobs.append(Job("timed", *own, may_go_ahead=not is_cold))  # it must find the caches filled
    return longest_first(jobs)


def _serving_for(variant: Variant, settings: Settings) -> Serving:
    """Eager has nothing that could go stale, and Inductor would compile for minutes at each LoRA.

    FP8 gets no soak either: its whole images are not meant to be eager's.
    """
    if variant.startup != "seconds" or variant.is_fp8:
        return Serving()
    if importlib.util.find_spec("peft") is None:
        raise BadInput("a serving run loads LoRAs, for which diffusers needs peft: pip install peft")
    return Serving(soak_requests=settings.requests)


def _check_checkpoints(workload: Workload) -> None:
    """Find a missing checkpoint now, rather than once in every worker."""
    is_cifar10 = workload.model == "cifar10"
    first = workload.checkpoint or (CIFAR10_CHECKPOINT if is_cifar10 else None)
    whole = ("model_index.json", "config.json") if is_cifar10 else ("model_index.json",)
    second = ("config.json",) if workload.model == "controlnet" else ("model_index.json",)
    for checkpoint, names in ((first, whole), (workload.second_checkpoint, second)):
        if checkpoint is None or Path(checkpoint).is_file():
            continue
        if not Path(checkpoint).is_dir():
            _check_hub(checkpoint, names[-1])
        elif not any(Path(checkpoint, name).exists() for name in names):
            raise BadInput(
                f"the folder {checkpoint} is no checkpoint of {workload.model}: it has no {names[0]}"
            )


def _check_hub(checkpoint: str, filename: str) -> None:
    if isinstance(huggingface_hub.try_to_load_from_cache(checkpoint, filename), str):
        return
    try:
        huggingface_hub.hf_hub_download(checkpoint, filename)
    except Exception as error:  # the Hub's errors share no base class
        raise BadInput(
            f"the checkpoint {checkpoint!r} is not on this disk, and the Hub did not give its {filename} "
            f"({type(error).__name__}); valid choices: a Hub id, a folder or a .safetensors file"
        ) from error
