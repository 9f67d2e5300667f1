import torch.nn.functional as F

from compilefast.ops.norm.layer_norm import layer_norm, skip_layer_norm

from .timing import Calls, random, report

SHAPES = [(8192, 320), (2048, 640), (512, 1280), (8192, 640), (2048, 1280), (154, 768)]


def calls(rows: int, width: int) -> Calls:
    x, residual, weight, bias = random(rows, width), random(rows, width), random(width), random(width)
    return {
        "ours": lambda: layer_norm(x, weight, bias, 1e-5),
        "PyTorch": lambda: F.layer_norm(x, (width,), weight, bias),
        "ours, with residual": lambda: skip_layer_norm(x, weight, bias, 1e-5, None, residual),
        "PyTorch, with residual": lambda: F.layer_norm(x + residual, (width,), weight, bias),
    }


def main() -> None:
    report("LayerNorm (rows, width)", calls, SHAPES)


if __name__ == "__main__":
    main()
