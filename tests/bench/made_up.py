"""Result files with chosen figures, for the tests of what reads them."""

from compilefast.bench import results
from compilefast.bench.results import Environment, Errors, Row, Run, Sample, Workload
from compilefast.bench.variants import COMPILEFAST

SD15 = Workload("sd15", 512, 512, 50)
SDXL = Workload("sdxl", 1024, 1024, 30)
FP8 = {"definition": {"function": COMPILEFAST, "options": {"precision": "fp8"}}}


def row(variant, wall_ms, workload=SD15, **fields):
    """Denoising takes 80% of each time. One time stands for five within 0.2% of it."""
    times = wall_ms if isinstance(wall_ms, list) else [wall_ms * 1.001**step for step in range(-2, 3)]
    samples = [Sample(time, 0.8 * time, workload.steps, 0.05 * time, 0.1 * time) for time in times]
    defaults = {
        "status": results.OK,
        "first_image_s": {"cold": 2.0, "warm": 1.0},
        "peak_memory_bytes": 4 * 2**30,
        "accuracy": {"unet": Errors(1e-3, 1e-3, 0.0)},
    }
    return Row(workload, variant, samples=samples, **defaults | fields)


def run(*rows, gpu="Some GPU", **fields):
    return Run(results.FORMAT_VERSION, Environment("cuda", "Some CPU", gpu), list(rows), rounds=5, **fields)


def saved(path, *rows, **fields):
    results.write(run(*rows, **fields), path)
    return str(path)
