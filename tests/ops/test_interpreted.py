"""Each kernel under Triton's interpreter, against float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ops.interpret import runs

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("op", sorted({name.split("-")[0] for name in runs()} - {"trial"}))
def test_kernel_is_as_accurate_as_pytorch(op, interpreter):
    check_runs(op, interpreter)


@pytest.mark.exhaustive
def test_the_kernels_pass_their_trials(interpreter):
    check_runs("trial", interpreter)


def check_runs(op, interpreter):
    names = [name for name in runs() if name.split("-")[0] == op]
    interpreter.stdin.write(json.dumps(names) + "\n")
    interpreter.stdin.flush()
    outcomes = json.loads(interpreter.stdout.readline())
    assert list(outcomes) == names
    failures = [f"{name}\n{failure}" for name, failure in outcomes.items() if failure]
    assert not failures, "\n".join(failures)


@pytest.fixture(scope="module")
def interpreter():
    with subprocess.Popen(
        [sys.executable, "-m", "tests.ops.interpret"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
