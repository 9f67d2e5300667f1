"""Ratios of times, with their uncertainty.

Noise in a time is proportional to it, so all is done on logarithms: a mean is the geometric mean, and a
ratio's interval is Welch's, which lets the two sides differ in spread and in number.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        interval = f"{self.low:.2f} to {self.high:.2f}" if math.isfinite(self.high) else "no interval"
        return f"{self.value:.2f}x ({interval})"


def ratio_of(numerator: Sequence[float], denominator: Sequence[float]) -> Ratio:
    sides = [[math.log(value) for value in side] for side in (numerator, denominator)]
    centre = statistics.fmean(sides[0]) - statistics.fmean(sides[1])
    if min(map(len, sides)) < 2:
        return Ratio(math.exp(centre), 0.0, math.inf)
    variances = [statistics.variance(side) / len(side) for side in sides]
    margin = 0.0
    if total := sum(variances):
        freedom = 1 / sum(
            (part / total) ** 2 / (len(side) - 1) for part, side in zip(variances, sides, strict=True)
        )
        margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))
