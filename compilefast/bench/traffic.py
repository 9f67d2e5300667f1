"""The requests of a serving workload. They are seeded, so every process makes the same ones."""

import random
from itertools import cycle, islice, product

from compilefast.bench.results import Request, Workload

FIRST_IMAGE, NEW_SIZE, NEW_LORA, NEW_SCALE, SEEN = "first image", "new size", "LoRA", "scale", "seen"
LORA_RANK = 64
ENDURANCE_REQUESTS, ENDURANCE_SIZES, ENDURANCE_LORAS = 200, 40, 5
ENDURANCE_STEPS = 2  # the second shows whether work that is reused between steps is right
STREAM_OPENING = 2  # through the first change of size: the requests in which torch.compile compiles

# In eighths of the workload's sides, which at the models' own sizes gives multiples of 64: anything else
# takes another branch of the UNet, and would cost stock one more compile. The first change moves both
# sides, for the same reason.
_STREAM_SIZES = {"a": (8, 8), "b": (9, 7), "c": (6, 10), "d": (10, 8)}
_STREAM_ORDER = "abbccdabdc"
# A block of the endurance test, as (which of four sizes, which of two LoRAs). It returns to sizes that it
# has seen, and switches the LoRA while the size stays, where a stale graph would fit.
_BLOCK = ((0, 0), (1, 0), (0, 0), (1, 0), (1, 1), (2, 1), (3, 1), (2, 1), (1, 1), (3, 1))
_BLOCK_SIZES = 4
ENDURANCE_MULTIPLE = 2 * len(_BLOCK)


def stream(workload: Workload) -> list[Request]:
    """Whole images at changing sizes. Each size comes again, which gives its warm time."""
    requests = []
    for index, letter in enumerate(_STREAM_ORDER):
        down, across = _STREAM_SIZES[letter]
        change = SEEN if letter in _STREAM_ORDER[:index] else NEW_SIZE if index else FIRST_IMAGE
        requests.append(Request(_eighths(workload.height, down), _eighths(workload.width, across), change))
    return requests


def changes(workload: Workload) -> list[Request]:
    """Each change is followed by the same request again, warm. The last leaves one LoRA on, at scale 1."""
    size = workload.height, workload.width
    odd_size = workload.height + 8, workload.width - 24  # not halved evenly by the UNet, unlike the stream's
    steps = [
        (odd_size, NEW_SIZE, None, 1.0, None),
        (size, NEW_LORA, 1, 1.0, None),
        (size, NEW_LORA, 2, 1.0, None),
        (size, NEW_SCALE, 2, 0.6, None),
        (size, NEW_SCALE, 2, 0.6, 0.5),
        (size, NEW_LORA, 1, 1.0, None),
    ]
    return [
        Request(*sides, kind, lora, scale, call_scale)
        for sides, change, lora, scale, call_scale in steps
        for kind in (change, SEEN)
    ]


def endurance(workload: Workload, count: int) -> list[Request]:
    """Both halves go through the same sizes, in different orders, so the second needs no more memory."""
    shuffler = random.Random(0)
    blocks = count // ENDURANCE_MULTIPLE
    possible = list(product(_sides(workload.height), _sides(workload.width)))
    sizes = shuffler.sample(possible, min(ENDURANCE_SIZES, _BLOCK_SIZES * blocks))
    requests = []
    for half in range(2):
        coming = cycle(shuffler.sample(sizes, len(sizes)))
        for block in range(half * blocks, (half + 1) * blocks):
            chosen = list(islice(coming, _BLOCK_SIZES))
            requests += [
                Request(*chosen[size], lora=1 + (block + lora) % ENDURANCE_LORAS) for size, lora in _BLOCK
            ]
    return requests


def _eighths(side: int, count: int) -> int:
    return 8 * round(side * count / 64)


def _sides(longest: int) -> range:
    return range(_eighths(longest, 2), longest + 1, 8)
