import torch.nn.functional as F
from torch import Tensor

from compilefast.ops.geglu import geglu


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return geglu(F.linear(x, weight, bias))
