"""A lock that a forked child finds free, whichever thread of its parent held it."""

import os
import threading


class ProcessLock:
    """Used as `with lock():`. It is reentrant."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        process = os.getpid()
        return self._by_process.get(process) or self._by_process.setdefault(process, threading.RLock())
