"""Run the notebooks on the files under results/, and save their outputs: python notebooks/execute.py"""

from pathlib import Path

import nbclient
import nbformat

if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        nbclient.execute(notebook, cwd=str(path.parent), record_timing=False)
        nbformat.write(notebook, path)
        print(f"wrote {path.name}")
