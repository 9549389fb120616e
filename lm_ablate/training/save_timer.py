"""When a run must save, and when it must stop to have saved by its time limit."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SAFETY = 2.0  # A shared disk is slower on some days.


class SaveTimer:
    """`deadline` is on `time.monotonic`'s clock."""

    def __init__(self, minutes: float, deadline: float = math.inf) -> None:
        self._interval, self._deadline = 60 * minutes, deadline
        self._longest_save = self._longest_wait = 0.0
        self._asked_at = math.inf
        now = time.monotonic()
        # With a limit, the first save comes early enough to learn from.
        self._due_at = now + min(self._interval, (deadline - now) / 3)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def is_last_chance(self) -> bool:
        """Whether a save might not end in time if we waited to be asked twice more.

        Ranks agree on a stop one question late.
        """
        now = time.monotonic()
        self._longest_wait, self._asked_at = max(self._longest_wait, now - self._asked_at), now
        return self._deadline - now < _SAFETY * (self._longest_save + self._longest_wait)

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._longest_save = max(self._longest_save, end - start)
        self._asked_at += end - start
        self._due_at = end + self._interval
