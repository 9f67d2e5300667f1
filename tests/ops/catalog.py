"""The cases of every op, by name."""

from tests.ops import attention_cases, cases, conv_cases

ODD_CASES = cases.ODD_CASES | attention_cases.ODD_CASES | conv_cases.ODD_CASES


def model_cases(side):
    return cases.model_cases(side) | attention_cases.model_cases(side) | conv_cases.model_cases(side)
