"""Which indices of one dimension each rank holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

Span = tuple[int, int]  # start and stop
Spans = tuple[Span, ...]


def tidy(spans: Iterable[Span]) -> Spans:
    """Without the empty ones, and with neighbours joined."""
    kept: list[Span] = []
    for start, stop in spans:
        if start < stop:
            kept.append((kept.pop()[0] if kept and kept[-1][1] == start else start, stop))
    return tuple(kept)


def even_sizes(size: int, ranks: int) -> list[int]:
    return [size // ranks + (rank < size % ranks) for rank in range(ranks)]


def overlaps(held: Spans, wanted: Spans) -> Iterator[tuple[int, Span]]:
    """The parts of `held` that are wanted: where each starts in the whole, and where it lies in `held`."""
    offset = 0
    for start, stop in held:
        for first, last in wanted:
            if (low := max(start, first)) < (high := min(stop, last)):
                yield low, (offset + low - start, offset + high - start)
        offset += stop - start


@dataclass(frozen=True)
class Share:
    """A rank's tensor is its spans, in rising order. Every rank knows all of them, and so decides alike."""

    dim: int
    spans: tuple[Spans, ...]

    @classmethod
    def of(cls, dim: int, spans: Iterable[Iterable[Span]]) -> "Share":
        return cls(dim, tuple(map(tidy, spans)))

    @classmethod
    def even(cls, dim: int, size: int, ranks: int) -> "Share":
        return cls.of(dim, ([span] for span in pairwise(accumulate(even_sizes(size, ranks), initial=0))))

    @classmethod
    def everything(cls, dim: int, size: int, ranks: int) -> "Share":
        return cls.of(dim, [[(0, size)]] * ranks)

    @classmethod
    def joined(cls, shares: Sequence["Share"], sizes: Sequence[int]) -> "Share":
        """Of a concatenation. Each rank keeps what it has of each part."""
        parts = (share.shifted(at).spans for share, at in zip(shares, accumulate([0, *sizes]), strict=False))
        return cls.of(shares[0].dim, (sum(spans, ()) for spans in zip(*parts, strict=True)))

    @property
    def sizes(self) -> list[int]:
        return [sum(stop - start for start, stop in spans) for spans in self.spans]

    def on(self, dim: int) -> "Share":
        return Share(dim, self.spans)

    def shifted(self, by: int) -> "Share":
        return Share.of(self.dim, ([(a + by, b + by) for a, b in spans] for spans in self.spans))

    def within(self, start: int, stop: int) -> "Share":
        """Of a slice."""
        clipped = ([(max(a, start), min(b, stop)) for a, b in spans] for spans in self.spans)
        return Share.of(self.dim, clipped).shifted(-start)

    def scaled(self, old: int, new: int) -> "Share | None":
        """The same fractions of a dimension of another size, if those are whole indices."""
        if old == new:
            return self
        if not old or any(end * new % old for spans in self.spans for span in spans for end in span):
            return None
        return Share.of(self.dim, ([(a * new // old, b * new // old) for a, b in s] for s in self.spans))

    def holds(self, wanted: "Share") -> bool:
        """Whether no rank wants anything of another's."""
        found = (sum(b - a for _, (a, b) in overlaps(*p)) for p in zip(self.spans, wanted.spans, strict=True))
        return list(found) == wanted.sizes
