"""Ratios of times, with their uncertainty.

Noise in a time is proportional to it, so all is done on logarithms: a mean is the geometric mean, and a
ratio's interval is Welch's, which lets the two sides differ in spread and in number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

from scipy.special import stdtrit

CONFIDENCE = 0.95
# Three standard deviations of normal noise, in median absolute deviations, which no outlier moves.
_FENCE = 3 * 1.4826
_LEAST_OUTLIER = math.log(1.05)
_MEDIAN_VARIANCE = math.pi / 2  # over a mean's


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        interval = f"{self.low:.2f} to {self.high:.2f}" if math.isfinite(self.high) else "no interval"
        return f"{self.value:.2f}x ({interval})"


def ratio_of(numerator: Sequence[float], denominator: Sequence[float]) -> Ratio:
    sides = [[math.log(time) for time in side] for side in (numerator, denominator)]
    return _welch(fmean(sides[0]) - fmean(sides[1]), sides)


def ratio_of_medians(numerator: Sequence[float], denominator: Sequence[float]) -> Ratio:
    """Outliers are pulled in before the spread is taken, or one would make any change look like noise."""
    sides = [_fenced(side) for side in (numerator, denominator)]
    return _welch(median(sides[0]) - median(sides[1]), sides, _MEDIAN_VARIANCE)


def outliers(times: Sequence[float]) -> list[int]:
    """The places of times that are far from the others, and over 5% from their median."""
    return [
        index
        for index, (time, fenced) in enumerate(zip(times, _fenced(times), strict=True))
        if math.log(time) != fenced and abs(math.log(time / median(times))) > _LEAST_OUTLIER
    ]


def is_above(times: Sequence[float], others: Sequence[float], factor: float) -> bool:
    """Outliers apart, every time is over `factor` times every other. Three rounds can show no more."""
    if min(len(times), len(others)) < 3:
        return False
    own, theirs = (set(side) - {side[index] for index in outliers(side)} for side in (times, others))
    return min(own) > factor * max(theirs)


def _fenced(times: Sequence[float]) -> list[float]:
    logarithms = [math.log(time) for time in times]
    centre = median(logarithms)
    reach = _FENCE * median(abs(value - centre) for value in logarithms)
    return [min(max(value, centre - reach), centre + reach) for value in logarithms]


def _welch(centre: float, sides: list[list[float]], inflation: float = 1.0) -> Ratio:
    if min(map(len, sides)) < 2:
        return Ratio(math.exp(centre), 0.0, math.inf)
    parts = [(inflation * variance(side) / len(side), len(side)) for side in sides]
    margin = 0.0
    if total := sum(part for part, _ in parts):
        freedom = 1 / sum((part / total) ** 2 / (count - 1) for part, count in parts)
        margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))
