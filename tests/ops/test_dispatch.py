import subprocess
import sys
from unittest import mock

import pytest
import torch

from compilefast.ops import dispatch

CUDA = torch.device("cuda", 0)


def reason(capability=(9, 0), failure=None):
    card, launch = mock.Mock(return_value=dispatch.Card(capability, 132)), mock.Mock(side_effect=failure)
    with mock.patch.multiple(dispatch, card=card, launch=launch, IMPORT_FAILURE=None):
        return dispatch.why_no_kernels.__wrapped__(CUDA)


def test_each_obstacle_is_named():
    assert reason() is None
    assert "too old" in reason(capability=(7, 5))
    assert "cache folder" in reason(failure=PermissionError("read-only"))
    assert "no C compiler" in reason(failure=RuntimeError("no C compiler"))
    assert "meta" in dispatch.why_no_kernels(torch.device("meta"))


def test_the_probe_compiles():
    offline = pytest.importorskip("tests.ops.offline")
    probe = dispatch.why_no_kernels.__wrapped__
    with offline.compiling_for(90) as kernels:
        assert probe(CUDA) is None
    assert len(kernels) == 1


def test_references_only_ends_with_its_block():
    x = torch.ones(4)
    with mock.patch.object(dispatch, "why_no_kernels", return_value=None):
        with pytest.raises(KeyError), dispatch.references_only():
            assert not dispatch.runs_kernel(x)
            raise KeyError
        assert dispatch.runs_kernel(x)


def test_kernels_decline_what_they_would_get_wrong():
    x = torch.ones(2, 4)
    with mock.patch.object(dispatch, "why_no_kernels", return_value=None):
        assert dispatch.runs_kernel(x, (x[0], (4,)), (None, (4,)))
        assert not dispatch.runs_kernel(x, (x[:1], x.shape))
        assert not dispatch.runs_kernel(x, (x.half(), x.shape))
        assert not dispatch.runs_kernel(x, (x.to("meta"), x.shape))
        assert not dispatch.runs_kernel(x.double())
        assert not dispatch.runs_kernel(x[:0])


def test_ops_work_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from compilefast.ops import cross_attention, dispatch, group_norm, layer_norm, linear_geglu, upsample_conv
assert linear_geglu.linear_geglu(torch.ones(2, 8), torch.ones(16, 8), None).shape == (2, 8)
print(dispatch.why_no_kernels(torch.device("cuda")))
"""
    assert "Triton cannot be imported" in subprocess.check_output([sys.executable, "-c", script], text=True)
