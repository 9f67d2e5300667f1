"""What can get worse in a row, apart from its time. These are measured once, so each has a fixed margin."""

from collections.abc import Iterator

from compilefast.bench.reading import serving
from compilefast.bench.results import Row
from compilefast.bench.tolerances import ALWAYS_ALLOWED, CLOSE_PSNR_DB, IMAGE_MARGIN_DB

ERROR_GROWTH = 1.25
PSNR_LOSS_DB = 3.0
FALLBACK_GROWTH = 1.5
MEMORY_GROWTH, MEMORY_SLACK_BYTES = 1.10, 32 * 2**20
FIRST_IMAGE_GROWTH, FIRST_IMAGE_SLACK_S = 1.75, 1.0  # it moves with what else is starting at the time


def regressions_of(base: Row, new: Row) -> Iterator[tuple[str, str]]:
    """Each as its name and what happened."""
    for name, errors in base.accuracy.items():
        before, after = errors.against_fp32, getattr(new.accuracy.get(name), "against_fp32", None)
        if before is not None and after is None:
            yield "accuracy", f"the {name} output has no finite error against fp32 any more"
        elif before is not None and after is not None and after > max(ERROR_GROWTH * before, ALWAYS_ALLOWED):
            yield "accuracy", f"the {name} error against fp32 went from {before:.1e} to {after:.1e}"

    if base.psnr_db is not None and new.psnr_db is not None:
        least = min(base.psnr_db - PSNR_LOSS_DB, CLOSE_PSNR_DB)
        if new.eager_psnr_db is not None and not base.changes_the_image:
            least = min(least, new.eager_psnr_db - IMAGE_MARGIN_DB / 2)  # above that, it is chance
        if new.psnr_db < least:
            yield "image", f"its PSNR against eager went from {base.psnr_db:.1f} to {new.psnr_db:.1f} dB"

    calls = [row.samples[0].unet_calls for row in (base, new)]
    if calls[0] != calls[1]:
        yield "steps", f"an image took {calls[0]} denoising steps, and now takes {calls[1]}"

    allowed = FALLBACK_GROWTH * max(1, len(new.samples) / len(base.samples))  # each round adds to the counts
    counts = ((why, base.fallbacks.get(why, 0), count) for why, count in new.fallbacks.items())
    if grown := [f"{why} ({old} to {count})" for why, old, count in counts if count > allowed * old]:
        yield "fallbacks", "; ".join(grown)

    was, now = base.peak_memory_bytes, new.peak_memory_bytes
    if was and now and now > max(MEMORY_GROWTH * was, was + MEMORY_SLACK_BYTES):
        yield "peak memory", f"it went from {was / 2**30:.2f} to {now / 2**30:.2f} GiB"

    for caches, was_s in base.first_image_s.items():
        now_s = new.first_image_s.get(caches, 0.0)
        if now_s > max(FIRST_IMAGE_GROWTH * was_s, was_s + FIRST_IMAGE_SLACK_S):
            yield "first image", f"with {caches} caches it went from {was_s:.1f} to {now_s:.1f} s"

    for target in serving.targets_of(new).values():
        if target.is_met(base) and target.is_met(new) is False:
            change = f"from {target.cell(base)} to {target.cell(new)}"
            yield target.name, f"it went {change}; the target is {target.goal}"
