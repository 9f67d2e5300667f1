from pathlib import Path

from compilefast.bench.running import plan, suite
from compilefast.bench.running.admission import GIB, fp32_cap, memory_needed, next_to_admit
from compilefast.bench.running.jobs import longest_first
from compilefast.bench.running.ledger import Ledger
from tests.bench import made_up


def jobs_of(name, **flags):
    settings = suite.settings_of(name, flags)
    cases = plan.cases_of(settings, "cuda")
    for case in cases:
        case.row.status = "pending"
    run = made_up.run(*(case.row for case in cases), caches=settings.caches)
    return longest_first(plan.jobs_for(cases, Ledger(run, Path())))


def waves(jobs, budget):
    """Admit all that fits, let it finish, and repeat."""
    while jobs:
        while batch := next_to_admit(jobs, budget):
            for job in batch:
                job.admitted = True
        yield [job for job in jobs if job.admitted]
        jobs = [job for job in jobs if not job.admitted]


def test_the_headline_run_on_an_80_gb_card():
    order = list(waves(jobs_of("headline"), 77.5 * GIB))
    assert [job.name for job in order[0][:2]] == [
        "sdxl-refiner torch-compile (cold)",
        "sdxl-refiner inductor (cold)",
    ]
    assert all(memory_needed(wave) <= 77.5 * GIB for wave in order)
    rows = {"sd15": 7, "sd21": 7, "controlnet": 6, "sdxl": 7, "sdxl-refiner": 5, "sdxl-turbo": 3}
    for model, count in rows.items():
        places = [
            (job.role, index)
            for index, wave in enumerate(order)
            for job in wave
            if job.workload.model == model
        ]
        timed = [index for role, index in places if role == "timed"]
        assert len(timed) == count
        apart = [job.name for wave in order[timed[0] + 1 :] for job in wave if job.workload.model == model]
        assert apart == (["sdxl xformers"] if model == "sdxl" else [])  # a seventh copy does not fit
        assert max(index for role, index in places if role != "timed") < timed[0]


def test_a_quick_cold_start_waits_until_few_long_compiles_are_left():
    for wave in waves(jobs_of("headline"), 1000 * GIB):
        startups = [job.variant.startup for job in wave if job.role == "cold"]
        assert startups.count("seconds") <= 2
        assert "seconds" not in startups or startups.count("minutes") <= 2


def test_a_small_card_splits_a_model_but_keeps_the_close_races_together():
    order = waves(jobs_of("headline", caches="shared", models=["sd15"]), 19 * GIB)
    assert [[job.variant.name for job in wave] for wave in order][1:] == [
        ["torch-compile", "inductor", "fused", "fused-fp8"],
        ["eager", "xformers", "fused-portable"],
    ]


def test_compiles_in_timed_processes_do_not_wait_for_each_other():
    timed = [job for job in jobs_of("transformers") if job.role == "timed"]
    first = {job.name for job in next(waves(timed, 77.5 * GIB))}
    assert {"wan torch-compile", "wan fused", "qwen-image torch-compile"} <= first


def test_what_seems_too_large_still_gets_its_try():
    assert [len(wave) for wave in waves(jobs_of("quick"), 1)] == [1, 1, 1]


def test_cold_compiles_share_the_memory_for_their_decodes():
    jobs = [job for job in jobs_of("headline", models=["sdxl", "sdxl-refiner"]) if job.role == "cold"]
    slow = [job for job in jobs if job.variant.startup == "minutes"]
    apart = [memory_needed([job]) for job in slow]
    assert memory_needed(slow[:2]) == sum(apart[:2])
    assert sum(apart) - 5 * GIB < memory_needed(slow) < sum(apart) - 4 * GIB


def test_only_a_first_try_in_fp32_is_held_to_its_plan():
    limited = {job.name: job for job in jobs_of("serving", models=["sdxl"]) if fp32_cap(job)}
    assert set(limited) == {"sdxl serving (reference)", "sdxl serving (fp32 endurance)"}
    assert 21 * GIB < fp32_cap(limited["sdxl serving (fp32 endurance)"]) < 26 * GIB  # it needs 20
    assert fp32_cap(limited["sdxl serving (fp32 endurance)"].again(alone=True)) is None


def test_a_second_try_has_the_device_to_itself():
    jobs = jobs_of("headline", models=["sd15"])
    jobs[1].alone = True
    assert [jobs[1]] in list(waves(jobs, 1000 * GIB))
