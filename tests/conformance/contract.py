"""What every compiled module owes its caller, whatever it computes."""

import torch

from tests.conformance.likeness import TOLERANCE, relative_distance, tensors


def from_seed(seed, function, /, *args, **kwargs):
    """The result, and the state in which the call leaves the default generators."""
    torch.manual_seed(seed)
    with torch.no_grad():
        result = function(*args, **kwargs)
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return result, [torch.get_rng_state(), *on_gpus]


def parameter_record(module):
    return {
        name: (id(parameter), parameter.data_ptr(), parameter.stride(), parameter.detach().clone())
        for name, parameter in module.named_parameters()
    }


def assert_telling(result, other):
    """A result that is not finite, or that other inputs give as well, would pass for nothing."""
    pairs = list(zip(tensors(result), tensors(other), strict=True))
    assert all(first.isfinite().all() for first, _ in pairs)
    assert max(relative_distance(first, second) for first, second in pairs) > 100 * TOLERANCE


def assert_honest(stats):
    assert stats.calls > 0
    assert stats.fast_calls + sum(stats.fallbacks.values()) == stats.calls, stats
    assert all(reason.strip() for reason in stats.fallbacks)


def assert_speed(before, after, falls_back):
    """Between two readings every call was fast, or else some fell back, all for the stated reason."""
    reasons = [reason for reason, calls in after.fallbacks.items() if calls > before.fallbacks.get(reason, 0)]
    if falls_back:
        assert reasons and all(falls_back in reason for reason in reasons), reasons
    else:
        assert not reasons
        assert after.fast_calls - before.fast_calls == after.calls - before.calls > 0
