"""A real worker process with no model and no torch. It acts as its variant's name says."""

import os
import subprocess
import sys
import time
from pathlib import Path

from compilefast.bench.worker.__main__ import serve
from tests.bench import scripted


class Session:
    def __init__(self, workload, variant, **_):
        self.workload, self.act = workload, variant.name

    def __getattr__(self, command):
        return lambda **_: scripted.answer_to(command, self.workload)

    def start(self):
        if self.act == "crashes":
            os.abort()
        if self.act == "fails on rank 1":
            Path(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}").write_text(str(os.getpid()))
            while len(list(Path().glob("rank *"))) < 2 or os.environ["RANK"] == "0":
                time.sleep(0.05)
            raise ValueError("no luck")
        if self.act == "hangs":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
            Path("draft").write_text(f"{os.getpid()} {child.pid}")
            Path("draft").rename("pids")
            time.sleep(120)
        if self.act == "runs out of memory once" and not Path("tried").exists():
            Path("tried").touch()
            raise MemoryError
        if self.act == "notes its cache":
            cache = Path(os.environ["TRITON_CACHE_DIR"])
            with Path("caches").open("a") as log:
                print(cache.exists(), file=log)
            cache.mkdir(exist_ok=True)
        return scripted.answer_to("start", self.workload)


if __name__ == "__main__":
    serve(Session)
