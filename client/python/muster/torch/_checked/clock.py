"""The watchdog's time, which leaves out the whiles in which it could not run."""

import time

# After a long gap, the daemon has this long to tell of a break.
_DOUBT = 1.0


class Clock:
    """The watchdog ticks it, and any thread reads it."""

    def __init__(self) -> None:
        self._ticked = time.monotonic()
        self._stopped_for = 0.0
        self._doubt_ends = 0.0
        self._longest_gap = float("inf")

    def allow_for(self, patience: float) -> None:
        """Peers wait that many seconds for this rank to hear of a break."""
        self._longest_gap = min(self._longest_gap, patience / 4)

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked > self._longest_gap:
            self._doubt_ends = now + _DOUBT
            self._stopped_for += now - self._ticked
        self._ticked = now

    def restart(self) -> None:
        """After a while in which there was nothing to watch."""
        self._ticked = time.monotonic()

    def now(self) -> float:
        return time.monotonic() - self._stopped_for

    def is_current(self) -> bool:
        """Whether a break would have been noticed before any peer gave up waiting."""
        now = time.monotonic()
        return now - self._ticked <= self._longest_gap and now >= self._doubt_ends
