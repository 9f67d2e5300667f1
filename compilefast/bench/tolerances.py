"""How far a variant may be from eager. The gate applies these limits, and the tables name them."""

from compilefast.bench.results import Row

# One call's error against fp32, over eager's own.
ALLOWED_RATIO = 2.0
# In an fp32 run eager is the reference, and its own error zero. This leaves room for another order of
# summation, and is below the rounding of any half-precision output.
ALWAYS_ALLOWED = 1e-4
# The most relative error against fp32 that a denoiser call may have in FP8. e4m3 has seven mantissa bits
# fewer than fp16, in which eager is off by up to 2.2e-3: so about this much, were every rounding in e4m3.
FP8_LIMIT = 0.3
# In bf16 it is also held to this multiple of eager's error, as e4m3 has four mantissa bits fewer.
FP8_RATIO_IN_BF16 = 16.0

# A loop amplifies rounding by an amount that depends on the model, and that varies by chance from one way of
# rounding to another. So a finished image may be ten times as far from eager's as eager's is from fp32's.
IMAGE_MARGIN_DB = 20.0
CLOSE_PSNR_DB = 48.0  # one level of 255, which always passes
UNRELATED_PSNR_DB = 15.0  # pictures that have nothing in common can come this near
MAX_PSNR_DB = 100.0  # for equal images, since JSON has no infinity


def least_psnr_db(row: Row) -> float | None:
    """None for a row that is meant to change the image, or has no yardstick."""
    if row.changes_the_image or row.eager_psnr_db is None:
        return None
    return min(CLOSE_PSNR_DB, row.eager_psnr_db - IMAGE_MARGIN_DB)
