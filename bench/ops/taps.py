from compilefast.ops.conv.taps import dense_taps

from .timing import Calls, random, report

SHAPES = [(320, 320), (640, 640), (1280, 1280), (1280, 2560)]


def calls(outputs: int, inputs: int) -> Calls:
    stored = random(outputs, inputs, 3, 3).movedim(1, -1)
    return {"ours": lambda: dense_taps(stored), "PyTorch": stored.contiguous}


def main() -> None:
    report("A 3x3 weight to channels last (outputs, inputs)", calls, SHAPES)


if __name__ == "__main__":
    main()
