import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """`compiled` draws fresh inputs, which must not depend on the tests that ran before."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
