"""Run the notebooks on the files under results/, and save their outputs: python notebooks/execute.py"""

import re
from pathlib import Path

import nbclient
import nbformat


def results_of(path: Path) -> Path:
    """The file that a notebook names as its `FILE`."""
    source = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells)
    (name,) = re.findall(r'^FILE = "(.+)"$', source, re.MULTILINE)
    return path.parent / name


if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.glob("*.ipynb")):
        if not results_of(path).exists():
            print(f"passed over {path.name}: there is no {results_of(path).name}")
            continue
        notebook = nbformat.read(path, as_version=4)
        nbclient.execute(notebook, cwd=str(path.parent), record_timing=False)
        nbformat.write(notebook, path)
        print(f"wrote {path.name}")
