import torch

from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.upsample_conv import phase_weights
from compilefast.ops.conv.winograd_conv import DOUBLED, winograd_input, winograd_weights
from compilefast.ops.conv.winograd_output import measured_winograd_output
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.fp8.quantize_map import quantize_map

from .timing import Calls, random, report

SHAPES = [(8, 1280), (16, 1280), (32, 640), (32, 1280), (64, 640)]


def calls(side: int, channels: int) -> Calls:
    x, bias = random(2, side, side, channels), random(channels)
    weight = random(channels, 3, 3, channels, std=(9 * channels) ** -0.5)
    phases, taps = phase_weights(weight), winograd_weights(weight, DOUBLED)
    values, row_scales = quantize_rows(phases.flatten(1))

    def in_e4m3() -> object:
        quantized, scales = quantize_map(x, row_scales)
        return conv_gemm(quantized, values.view(phases.shape), bias, None, None, None, None, None, scales)

    def by_winograd() -> object:
        products = torch.bmm(winograd_input(x, DOUBLED), taps.mT)
        return measured_winograd_output(products, 2, 2 * side, 2 * side, bias)

    return {
        "e4m3": in_e4m3,
        "of which quantising": lambda: quantize_map(x, row_scales),
        "Winograd": by_winograd,
    }


def main() -> None:
    report("Upsampling and a 3x3 convolution in FP8 (side, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
