"""The cases of every op, by name."""

from tests.ops import cases, plain_cases
from tests.ops.attention import cases as attention_cases
from tests.ops.conv import cases as conv_cases
from tests.ops.conv import video_cases, winograd_cases
from tests.ops.fp8 import cases as fp8_cases
from tests.ops.linear import cases as linear_cases
from tests.ops.norm import cases as norm_cases

_FILES = (
    cases,
    attention_cases,
    conv_cases,
    fp8_cases,
    linear_cases,
    norm_cases,
    plain_cases,
    video_cases,
    winograd_cases,
)
ODD_CASES = {name: case for file in _FILES for name, case in file.ODD_CASES.items()}


def model_cases(side):
    return {name: case for file in _FILES for name, case in file.model_cases(side).items()}
