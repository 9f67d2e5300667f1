from compilefast.ops.linear.bias_residual import bias_residual

from .timing import Calls, random, report

SHAPES = [(8192, 320), (512, 1280), (32768, 320), (2**20, 128), (2**20, 3)]


def calls(pixels: int, channels: int) -> Calls:
    x, bias, residual = random(pixels, channels), random(channels), random(pixels, channels)
    return {"ours": lambda: bias_residual(x, bias, residual), "PyTorch": lambda: x + bias + residual}


def main() -> None:
    report("Bias + residual (pixels, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
