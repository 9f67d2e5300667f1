import torch.nn.functional as F

from compilefast.ops.norm.layer_norm import layer_norm
from compilefast.ops.prefetch import Upcoming

from .timing import Calls, random, report

SHAPES = [(256, 1280, 1280), (256, 1280, 3840), (2048, 640, 640), (2048, 1280, 1280), (2048, 1280, 3840)]


def calls(rows: int, depth: int, width: int) -> Calls:
    x, gain, weight = random(rows, depth), random(depth), random(width, depth, std=depth**-0.5)
    filler = random(2**25)  # It pushes the weight out of L2. The copy of x brings that back.

    def layer(asks: bool) -> object:
        filler.neg_()
        upcoming = Upcoming(weight, width, 0) if asks else None
        return F.linear(layer_norm(x.clone(), gain, gain, 1e-5, upcoming=upcoming), weight)

    return {"cold": lambda: layer(False), "prefetched": lambda: layer(True), "emptying L2 alone": filler.neg_}


def main() -> None:
    report("Emptying L2, LayerNorm and a linear layer (rows, inputs, outputs)", calls, SHAPES)


if __name__ == "__main__":
    main()
