from compilefast.ops.linear.geglu import geglu, geglu_reference

from .timing import Calls, random, report

SHAPES = [(8192, 1280), (2048, 2560), (2048, 5120)]


def calls(rows: int, width: int) -> Calls:
    h = random(rows, 2 * width)
    return {"ours": lambda: geglu(h), "PyTorch": lambda: geglu_reference(h)}


def main() -> None:
    report("GEGLU (rows, output width)", calls, SHAPES)


if __name__ == "__main__":
    main()
