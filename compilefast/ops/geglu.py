import torch.nn.functional as F
from torch import Tensor


def geglu(h: Tensor) -> Tensor:
    value, gate = h.chunk(2, -1)
    return (value * F.gelu(gate)).contiguous()
