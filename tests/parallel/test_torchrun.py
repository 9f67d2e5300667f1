"""The script in the docs runs as it stands, and every process ends cleanly."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_script(tmp_path):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/several-gpus.md").read_text(), re.S)[1]
    check = "assert compilefast.parallel.mesh.current_mesh().traffic['unet'].split == 'guidance=2'\n"
    (tmp_path / "generate.py").write_text(script + check)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    settings = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launch.split(), "generate.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True, timeout=240)
    assert (tmp_path / "lighthouse.png").stat().st_size
