"""The benchmark harness, run as ``python -m compilefast.bench``. `load` reads its results into pandas."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["load"]


def load(path: str | os.PathLike[str], *, samples: bool = False, requests: bool = False) -> "pd.DataFrame":
    """A result file as a DataFrame: a line per workload and variant.

    With `samples` it has a line per timed image, and with `requests` per timed request of a serving run.
    """
    from compilefast.bench import results
    from compilefast.bench.errors import BadInput
    from compilefast.bench.reading import frames

    if samples and requests:
        raise BadInput("samples and requests are different frames; ask for one of them")
    run = results.read(path)
    if requests:
        return frames.request_frame(run)
    return frames.sample_frame(run) if samples else frames.summary_frame(run)
