"""The benchmark harness, run as ``python -m compilefast.bench``. `load` reads its results into pandas."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["load"]


def load(path: str | os.PathLike[str], *, samples: bool = False) -> "pd.DataFrame":
    """A result file as a DataFrame: a line per workload and variant, or with `samples` per timed image."""
    from compilefast.bench import results
    from compilefast.bench.reading import frames

    run = results.read(path)
    return frames.sample_frame(run) if samples else frames.summary_frame(run)
