"""Each row's private compile caches. They outlive an interrupted run, so that `--resume` finds them."""

import shutil
from pathlib import Path

from compilefast.bench.running.jobs import Job

_FILLED = "filled"


def is_filled(folder: Path) -> bool:
    return (folder / _FILLED).exists()


def mark_filled(folder: Path) -> None:
    (folder / _FILLED).touch()


def variables_for(job: Job, folder: Path, caches: str) -> dict[str, str]:
    """Point a job's compilers at `folder`, which is emptied if the job is to start cold."""
    if caches == "shared" or job.role not in ("cold", "timed"):
        return {}
    if (job.role == "cold" or caches == "cold") and folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
