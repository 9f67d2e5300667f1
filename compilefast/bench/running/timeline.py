"""The run's progress, as lines that double as a record of where its time went."""

import sys
import time

from compilefast.bench.results import PENDING, Row

QUIET_S = 30


class Timeline:
    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self._begun = self._last_line = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._begun

    def say(self, message: str) -> None:
        self._last_line = time.monotonic()
        done = sum(row.status != PENDING for row in self._rows)
        print(
            f"[{self.elapsed_s:4.0f} s, {done}/{len(self._rows)} rows] {message}", file=sys.stderr, flush=True
        )

    def say_if_quiet(self, message: str) -> None:
        if time.monotonic() - self._last_line > QUIET_S:
            self.say(message)
