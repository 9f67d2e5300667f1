"""The requests of a serving workload. They are seeded, so every process makes the same ones."""

import random
from itertools import cycle, islice, product

from compilefast.bench.models.catalog import MODELS, TRANSFORMERS, grain
from compilefast.bench.results import Request, Workload

FIRST_IMAGE, NEW_SIZE, NEW_LORA, NEW_SCALE, SEEN = "first image", "new size", "LoRA", "scale", "seen"
NEW_LENGTH, NEW_ADAPTER_SCALE = "new length", "adapter scale"
LORA_RANK = 64
ENDURANCE_REQUESTS, ENDURANCE_SIZES, ENDURANCE_LORAS = 200, 40, 5
ENDURANCE_STEPS = 2  # the second shows whether work that is reused between steps is right
STREAM_OPENING = 2  # through the first change of size: the requests in which torch.compile compiles

# In eighths of the workload's sides, which at the models' own sizes gives multiples of 64: anything else
# takes another branch of the UNet, and would cost stock one more compile. The first change moves both
# sides, for the same reason.
_STREAM_SIZES = {"a": (8, 8), "b": (9, 7), "c": (6, 10), "d": (10, 8)}
_STREAM_ORDER = "abbccdabdc"
_STREAM_TOKENS = (77, 130)  # far enough apart to differ after any padding
# A block of the endurance test, as (which of four sizes, which of two LoRAs). It returns to sizes that it
# has seen, and switches the LoRA while the size stays, where a stale graph would fit.
_BLOCK = ((0, 0), (1, 0), (0, 0), (1, 0), (1, 1), (2, 1), (3, 1), (2, 1), (1, 1), (3, 1))
_BLOCK_SIZES = 4
# The places in a block that have another scale. Their sizes have been seen, so a stale program would fit.
_LORA_SCALES, _ADAPTER_SCALES = {8: 0.6, 9: 0.6}, {2: 0.5, 3: 0.5}
ENDURANCE_MULTIPLE = 2 * len(_BLOCK)


def stream(workload: Workload) -> list[Request]:
    """Whole images at changing sizes and prompt lengths. Each comes again, which gives its warm time."""
    requests, size, step = [], (workload.height, workload.width), grain(workload.model)
    for index, letter in enumerate(_STREAM_ORDER):
        down, across = _STREAM_SIZES[letter]
        change = SEEN if letter in _STREAM_ORDER[:index] else NEW_SIZE if index else FIRST_IMAGE
        requests.append(Request(_eighths(size[0], down, step), _eighths(size[1], across, step), change))
    lengths = _STREAM_TOKENS if workload.model in TRANSFORMERS else ()  # CLIP pads every prompt alike
    return requests + [
        Request(*size, kind, tokens=tokens) for tokens in lengths for kind in (NEW_LENGTH, SEEN)
    ]


def changes(workload: Workload) -> list[Request]:
    """Each change is followed by the same request again, warm."""
    size, step = (workload.height, workload.width), grain(workload.model)
    odd_size = size[0] + step, size[1] - 3 * step  # not halved evenly by a UNet, unlike the stream's
    steps = [
        (odd_size, NEW_SIZE, None, 1.0, None),
        (size, NEW_LORA, 1, 1.0, None),
        (size, NEW_LORA, 2, 1.0, None),
        (size, NEW_SCALE, 2, 0.6, None),
        (size, NEW_SCALE, 2, 0.6, 0.5),
        (size, NEW_LORA, 1, 1.0, None),
    ]
    adapted = [
        Request(*size, kind, adapter_scale=scale)
        for scale in ((0.6, 0.3) if MODELS[workload.model].has_adapter else ())
        for kind in (NEW_ADAPTER_SCALE, SEEN)
    ]
    return adapted + [
        Request(*sides, kind, lora, scale, call_scale)
        for sides, change, lora, scale, call_scale in steps
        for kind in (change, SEEN)
    ]


def endurance(workload: Workload, count: int) -> list[Request]:
    """Both halves go through the same sizes, in different orders, so the second needs no more memory."""
    shuffler = random.Random(0)
    blocks = count // ENDURANCE_MULTIPLE
    step = grain(workload.model)
    possible = list(product(_sides(workload.height, step), _sides(workload.width, step)))
    sizes = shuffler.sample(possible, min(ENDURANCE_SIZES, _BLOCK_SIZES * blocks, len(possible)))
    requests, adapter_scales = [], _ADAPTER_SCALES if MODELS[workload.model].has_adapter else {}
    for half in range(2):
        coming = cycle(shuffler.sample(sizes, len(sizes)))
        for block in range(half * blocks, (half + 1) * blocks):
            chosen = list(islice(coming, _BLOCK_SIZES))
            requests += [
                Request(
                    *chosen[size],
                    lora=1 + (block + lora) % ENDURANCE_LORAS,
                    scale=_LORA_SCALES.get(place, 1.0),
                    adapter_scale=adapter_scales.get(place, 1.0),
                )
                for place, (size, lora) in enumerate(_BLOCK)
            ]
    return requests


def _eighths(side: int, count: int, step: int) -> int:
    return step * round(side * count / 8 / step)


def _sides(longest: int, step: int) -> range:
    return range(_eighths(longest, 2, step), longest + 1, step)
