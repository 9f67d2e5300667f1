"""The wheel holds all that an installed copy needs."""

import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

import compilefast

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel(tmp_path):
    for folder in ("compilefast", "bench"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path], check=True)
    (wheel,) = (tmp_path / "dist").iterdir()

    sources = {str(file.relative_to(ROOT)) for file in (ROOT / "compilefast").rglob("*.py")}
    suites = {f"compilefast/bench/suites/{file.name}" for file in (ROOT / "bench/suites").iterdir()}
    with zipfile.ZipFile(wheel) as archive:
        assert {"compilefast/py.typed", *sources, *suites} <= set(archive.namelist())
        found = PathDistribution(zipfile.Path(archive, f"compilefast-{compilefast.__version__}.dist-info/"))
        assert found.metadata["License-Expression"] == "Apache-2.0"
        assert found.entry_points.select(group="torch_dynamo_backends").names == {"compilefast"}
        assert all("extra ==" in need for need in found.requires if need.startswith("triton"))
