import torch.nn.functional as F

from .timing import Calls, random, report

# PixArt and SD3.5's text stream are packed. SD3.5's image stream, Wan and FLUX's streams are not.
SHAPES = [(8192, 1152), (666, 1536), (8192, 1536), (7800, 1536), (512, 3072), (4608, 3072)]


def calls(rows: int, width: int) -> Calls:
    x, weight, bias = random(rows, width), random(3 * width, width, std=width**-0.5), random(3 * width)
    return {
        "packed": lambda: F.linear(x, weight, bias),
        "apart": lambda: [F.linear(x, *part) for part in zip(weight.chunk(3), bias.chunk(3), strict=True)],
    }


def main() -> None:
    report("Q, K and V (rows, width)", calls, SHAPES)


if __name__ == "__main__":
    main()
