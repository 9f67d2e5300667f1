ODD_CASES = {}


def model_cases(side):
    return {}
