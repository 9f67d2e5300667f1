"""How many ranks each split takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parallel:
    """The product of the three degrees is the number of ranks. Only `stale_after` changes the image."""

    guidance: int = 1  # 2 gives each half of the batch its own ranks
    sequence: int = 1  # of a transformer's tokens
    patches: int = 1  # of a UNet's rows
    stale_after: int | None = None  # after so many exact steps, patches see each other's previous step

    def __post_init__(self) -> None:
        for name in ("guidance", "sequence", "patches", "stale_after"):
            value = getattr(self, name)
            if (type(value) is not int or value < 1) and (name, value) != ("stale_after", None):
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}")
        if self.guidance > 2:
            raise ValueError(f"guidance must be 1 or 2, as a batch has two halves, not {self.guidance}")
        if self.stale_after and (self.patches == 1 or self.sequence > 1):
            raise ValueError("stale_after needs patches=2 or more, and sequence=1")

    @property
    def ranks(self) -> int:
        return self.guidance * self.sequence * self.patches

    def __str__(self) -> str:
        named = [f"{name}={n}" for name, n in vars(self).items() if name != "stale_after" and n > 1]
        return ", ".join([*named, f"stale_after={self.stale_after}"] if self.stale_after else named)
