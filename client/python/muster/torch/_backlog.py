"""The calls of a process group whose outcome the program does not know yet."""

from muster._errors import PeerLost, warn
from muster.torch._work import Work


class Backlog:
    """It holds a call until that has succeeded, or the program has heard its error.

    Programs count on a later barrier, or on the group's end, to finish calls that
    they do not wait for. So that is where they hear of those that failed.
    """

    def __init__(self) -> None:
        # Oldest first, with whether each is a collective. Every use of it is one
        # operation on the dict, which needs no lock.
        self._works: dict[Work, bool] = {}

    def add(self, work: Work, is_collective: bool) -> None:
        self._works[work] = is_collective
        work.on_heard = self._discard
        work.when_ended(lambda: None if work.error else self._discard(work))

    def _discard(self, work: Work) -> None:
        self._works.pop(work, None)

    def due_at_barrier(self) -> list[Work]:
        """The collectives so far, and the sends and receives that have failed.

        Other sends and receives may have a peer that comes much later, or never.
        """
        return [
            work
            for work, is_collective in self._works.copy().items()
            if is_collective or (work.settle(0) and work.error is not None)
        ]

    def raise_unheard(self, works: list[Work]) -> None:
        """Finishes them, and raises the first error that nobody has heard.

        One that went into a future is left for the end, as that has probably
        raised it already.
        """
        for work in works:
            work.settle()
        if errors := self._take([work for work in works if not work.has_future]):
            errors[0].add_note(_origin_of(errors))
            raise errors[0]

    def report_unheard(self, waits: bool) -> None:
        """At the group's end, where raising would leave PyTorch half shut down."""
        works = []
        for work, is_collective in self._works.copy().items():
            work.settle(None if waits and is_collective else 0)
            # A listener's last receive fails only because the others leave too.
            if is_collective or not isinstance(work.error, PeerLost):
                works.append(work)
        if errors := self._take(works):
            warn(f"{_origin_of(errors)} {errors[0]}")

    def _take(self, works: list[Work]) -> list[Exception]:
        return [
            work.error
            for work in works
            if work.error is not None and self._works.pop(work, None) is not None
        ]


def _origin_of(errors: list[Exception]) -> str:
    others = f", and so have {len(errors) - 1} later ones" if errors[1:] else ""
    return f"An earlier call that nobody waited for has failed{others}."
